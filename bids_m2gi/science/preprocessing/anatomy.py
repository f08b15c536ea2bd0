"""From a T1-weighted head to a segmented brain and its warp to the template."""

from dataclasses import dataclass

import numpy as np

from bids_m2gi.science.preprocessing.antspy import syn
from bids_m2gi.science.preprocessing.extraction import extract_brain
from bids_m2gi.science.preprocessing.linear import Comparison, Scale
from bids_m2gi.science.preprocessing.quality import checked, dice
from bids_m2gi.science.preprocessing.search import RIM, locate
from bids_m2gi.science.preprocessing.shading import without_bias
from bids_m2gi.science.preprocessing.tissues import Brain, segment
from bids_m2gi.science.preprocessing.transforms import moved
from bids_m2gi.science.preprocessing.volume import Volume
from bids_m2gi.science.preprocessing.warp import Normalisation

BRAIN_SIZES = (0.8, 0.92)  # the template is larger than most brains
FINEST_VOXEL = 1.0
FINEST_WARP = 2.0
AFFINE_SCALE = Scale(voxel=4.0, block=36.0)


@dataclass(frozen=True)
class Anatomy:
    brain: Brain
    normalisation: Normalisation
    measures: dict[str, float]


def preprocess_anatomy(head: Volume, template: Brain) -> Anatomy:
    """Correct, strip, segment and register a T1w; raise RegistrationError if a measure says that it failed.

    The template has no skull, so the head is first warped to it roughly, to find the brain; the stripped brain then
    gets the fine warp.
    """
    head = head.coarsened(FINEST_VOXEL)
    template = template.coarsened(max(FINEST_WARP, float(head.spacing.min())))
    linear, measures = affine_to_template(head, template)
    head = head.cropped(moved(linear, template.mask.points(template.mask.data)), margin=15.0)

    rough = template.coarsened(2 * float(template.t1w.spacing.min()))
    first = syn(rough.t1w, rough.mask.dilated(RIM).data, head, linear, fine_steps=8, stiffness=0.25)
    guess = template.pulled(head, first.to_template)
    t1w = without_bias(head, guess)
    mask = extract_brain(t1w, guess)

    stripped = t1w.holding(t1w.data * mask.data)
    final = syn(template.t1w, template.mask.dilated(2 * RIM).data, stripped, linear, fine_steps=12)
    within = final.to_template(mask.points(mask.data))
    tissues = segment(t1w, mask.data, np.array([prior.at(within) for prior in template.tissues]))

    points = final.to_subject(template.mask.points())
    overlap = dice(mask.at(points) > 0.5, template.mask.data & (head.inset(points) >= 0))
    return Anatomy(Brain(t1w, mask, tissues), final, measures | checked(TemplateDice=overlap))


def affine_to_template(head: Volume, template: Brain) -> tuple[np.ndarray, dict[str, float]]:
    """The transform from template to head, and its measures.

    They are taken here because a warp can make nearly anything resemble the template.
    """
    head, region = head.coarsened(FINEST_WARP), template.mask.dilated(RIM).data
    linear = locate(template.t1w, region, head, BRAIN_SIZES, stretch=True)
    linear = Comparison(template.t1w, region, head, AFFINE_SCALE).refine(linear, stretch=True)
    interior = Comparison(template.t1w, template.interior, head, AFFINE_SCALE)
    return linear, checked(
        AffineCorrelation=interior.score(linear),
        BrainSize=np.linalg.det(linear),
        T1wCoverage=interior.seen(linear).mean(),
    )
