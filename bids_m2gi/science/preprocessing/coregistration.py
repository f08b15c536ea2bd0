"""The mean BOLD image against a segmented brain: the subject's, or else the template."""

import numpy as np

from bids_m2gi.science.preprocessing.anatomy import AFFINE_SCALE, BRAIN_SIZES
from bids_m2gi.science.preprocessing.antspy import syn
from bids_m2gi.science.preprocessing.linear import Comparison, Scale
from bids_m2gi.science.preprocessing.quality import checked, dice
from bids_m2gi.science.preprocessing.search import RIM, locate
from bids_m2gi.science.preprocessing.tissues import Brain
from bids_m2gi.science.preprocessing.transforms import moved
from bids_m2gi.science.preprocessing.volume import Volume
from bids_m2gi.science.preprocessing.warp import Normalisation

USUAL_CONTRAST = np.array([1.0, 0.85, 1.0])  # grey, white and fluid in a T2*-weighted image: only a start
FINE_SCALE = Scale(voxel=2.5, block=20.0)
DIRECT_WARP = 4.0  # mm


def bold_to_t1w(reference: Volume, brain: Brain) -> tuple[np.ndarray, dict[str, float]]:
    """The rigid transform from the T1w to the BOLD reference, and its measures.

    The mirror image is fitted too. If it fits clearly better, one of the two headers has left and right swapped.
    """
    matrix = _by_tissues(reference, brain, _by_outline(reference, brain, sizes=(1.0,), stretch=False))
    measures = _overlap(reference, brain, matrix)
    measures |= checked(TissueCorrelation=_tissue_correlation(reference, brain, matrix))
    mirror = Volume(reference.data, np.diag([-1.0, 1, 1, 1]) @ reference.affine)
    to_mirror = _by_tissues(mirror, brain, _by_outline(mirror, brain, sizes=(1.0,), stretch=False))
    advantage = _tissue_correlation(mirror, brain, to_mirror) - measures["TissueCorrelation"]
    return matrix, measures | checked(MirrorAdvantage=advantage)


def bold_to_template(reference: Volume, template: Brain) -> tuple[Normalisation, dict[str, float]]:
    """With no T1w: an affine transform and a stiff warp to the template's tissues, shaded like this BOLD image."""
    template = template.coarsened(max(DIRECT_WARP, float(reference.spacing.min())))
    matrix = _by_outline(reference, template, BRAIN_SIZES, stretch=True)
    pattern, region = _as_bold(template, _contrast(reference, template, matrix)), template.mask.dilated(RIM).data
    matrix = Comparison(pattern, region, reference, AFFINE_SCALE).refine(matrix, stretch=True)
    measures = _overlap(reference, template, matrix)
    measures |= checked(
        TemplateCorrelation=_tissue_correlation(reference, template, matrix), BrainSize=np.linalg.det(matrix)
    )
    return syn(pattern, region, reference, matrix, fine_steps=10, stiffness=0.5), measures


def _by_outline(reference: Volume, brain: Brain, sizes: tuple[float, ...], stretch: bool) -> np.ndarray:
    pattern, region = _as_bold(brain, USUAL_CONTRAST), brain.mask.dilated(2 * RIM).data
    matrix = locate(pattern, region, reference, sizes, stretch)
    return Comparison(pattern, region, reference, AFFINE_SCALE).refine(matrix, stretch)


def _by_tissues(reference: Volume, brain: Brain, matrix: np.ndarray) -> np.ndarray:
    """Refine on the borders inside the brain: the outer edge of an EPI is distorted, and fluid makes it look larger."""
    for scale in (AFFINE_SCALE, FINE_SCALE):
        pattern = _as_bold(brain, _contrast(reference, brain, matrix))
        matrix = Comparison(pattern, brain.interior, reference, scale).refine(matrix, stretch=False)
    return matrix


def _tissue_correlation(reference: Volume, brain: Brain, matrix: np.ndarray) -> float:
    pattern = _as_bold(brain, _contrast(reference, brain, matrix))
    return Comparison(pattern, brain.interior, reference, AFFINE_SCALE).score(matrix)


def _as_bold(brain: Brain, contrast: np.ndarray) -> Volume:
    return brain.t1w.holding(np.tensordot(contrast, [p.data for p in brain.tissues], 1))


def _contrast(reference: Volume, brain: Brain, matrix: np.ndarray) -> np.ndarray:
    """The tissues' brightness relative to grey matter's, by regressing the image's fine detail on the maps'.

    It is learnt because it depends on the sequence: fluid is bright at a long TR, and dark at a short one.
    """
    points = moved(matrix, brain.t1w.points())
    image = brain.t1w.holding(reference.at(points))
    usable = brain.interior & (reference.inset(points) >= 0.5)
    if not image.data[usable].any():
        return USUAL_CONTRAST
    usable &= image.data > 0.5 * np.median(image.data[usable])
    detail = (image.data / image.local_mean(usable, 20.0) - 1)[usable]
    maps = [p.blurred_to(float(reference.spacing.mean())) for p in brain.tissues[1:]]
    design = np.column_stack([(p.data - p.local_mean(usable, 20.0))[usable] for p in maps])
    return np.r_[1, 1 + np.linalg.lstsq(design, detail)[0]]


def _overlap(reference: Volume, brain: Brain, matrix: np.ndarray) -> dict[str, float]:
    seen = reference.inset(moved(matrix, brain.mask.points(brain.mask.data))) >= 0
    measures = checked(BoldCoverage=seen.mean())
    points = moved(np.linalg.inv(matrix), reference.points())
    inside, near = (mask.at(points) > 0.5 for mask in (brain.mask, brain.mask.dilated(2 * RIM)))
    bright = near & (reference.data > 0.5 * np.median(reference.data[inside]))  # face and neck can be bright too
    return measures | checked(BoldDice=dice(bright, inside))
