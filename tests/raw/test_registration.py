import numpy as np
import pytest
from scipy.linalg import polar

from bids_m2gi.science.preprocessing.anatomy import affine_to_template, preprocess_anatomy
from bids_m2gi.science.preprocessing.coregistration import bold_to_t1w
from bids_m2gi.science.preprocessing.quality import RegistrationError, dice
from bids_m2gi.science.preprocessing.shading import without_bias
from bids_m2gi.science.preprocessing.transforms import about, moved, rigid, rigid_parameters
from bids_m2gi.science.preprocessing.volume import Volume
from bids_m2gi.simulate.raw import BRAIN_CENTRE, Head, Truth, simulate_bold, simulate_t1w
from bids_m2gi.steps.preprocess.brains import template

UPSIDE_DOWN = np.diag([-1.0, 1, -1, 1])
FAR_OFF = rigid(np.array([80, -110, 60, *np.radians([35, -15, 20])]), np.zeros(3))


def within_a_tenth(error, centre):
    parameters = rigid_parameters(error, centre)
    return np.abs(parameters[:3]).max() < 0.1 and np.degrees(np.abs(parameters[3:]).max()) < 0.1


@pytest.fixture(scope="module")
def subject():
    """A head, its true brain, and a mean BOLD image in the same pose."""
    rng = np.random.default_rng(2)
    head = Head.random(rng)
    series, affine = simulate_bold(Truth(head, np.array([np.eye(4)] * 4), np.zeros((5, 4))), 3.0, rng)
    brain = template().pulled(head.grid(2.0, (80, 100, 90)), head.to_template)
    return head, brain, Volume(series.mean(axis=3), affine).evened()


def test_the_affine_comes_back_from_far_off_centre():
    rng = np.random.default_rng(0)
    head = Head.random(rng, warp=0)
    t1w = simulate_t1w(head, 3.0, rng)
    found, _ = affine_to_template(Volume(t1w.data, FAR_OFF @ t1w.affine), template())
    error = np.linalg.inv(FAR_OFF @ head.linear) @ found
    turn, stretch = polar(error[:3, :3])
    assert within_a_tenth(about(BRAIN_CENTRE, turn, moved(error, BRAIN_CENTRE) - BRAIN_CENTRE), BRAIN_CENTRE)
    assert stretch == pytest.approx(np.eye(3), abs=0.005)


def test_warp_mask_and_tissues_come_back(subject):
    head, _, _ = subject
    anatomy = preprocess_anatomy(simulate_t1w(head, 4.0, np.random.default_rng(0)), template())
    points, warp = template().mask.points(template().mask.data), anatomy.normalisation
    error = np.linalg.norm(head.to_template(warp.to_subject(points)) - points, axis=0).mean()
    affine_error = np.linalg.norm(head.to_template(moved(warp.linear, points)) - points, axis=0).mean()
    assert error < min(1.0, affine_error / 2)  # a quarter of a voxel
    assert np.linalg.norm(warp.to_template(warp.to_subject(points)) - points, axis=0).mean() < 0.2

    found = anatomy.brain
    true = template().pulled(found.t1w, head.to_template)
    assert dice(found.mask.data, true.mask.data) > 0.93
    for ours, planted in zip(found.tissues[:2], true.tissues, strict=False):
        assert dice(ours.data > 0.5, planted.data > 0.5) > 0.75


def test_a_coils_shading_is_removed():
    brain = template().coarsened(8.0)
    points, inside = brain.t1w.points(), brain.mask.data
    shading = 1 + 3 * sum(np.exp(-np.linalg.norm(points.T - [x, -40, 20], axis=-1).T / 50) for x in (-100, 100))
    plain, shaded = (without_bias(brain.t1w.holding(brain.t1w.data * field), brain).data for field in (1, shading))
    assert np.log(shaded[inside] / plain[inside]).std() < np.log(shading[inside]).std() / 4


@pytest.mark.parametrize("fault", ["upside down", "noise", "phantom"])
def test_a_t1w_that_cannot_be_registered_is_caught(subject, fault):
    rng = np.random.default_rng(0)
    t1w = simulate_t1w(subject[0], 5.0, rng)
    ball = np.linalg.norm(t1w.points().T - moved(subject[0].linear, BRAIN_CENTRE), axis=-1).T < 75
    images = {
        "upside down": Volume(t1w.data, UPSIDE_DOWN @ t1w.affine),
        "noise": t1w.holding(rng.random(ball.shape)),
        "phantom": t1w.holding(ball + 0.02 * rng.random(ball.shape)),
    }
    with pytest.raises(RegistrationError, match="local correlation with the template"):
        preprocess_anatomy(images[fault], template())


@pytest.mark.parametrize("slices", [slice(None), slice(18, 38)], ids=["whole", "slab"])
def test_bold_to_t1w_comes_back_within_a_tenth(subject, slices):
    head, brain, bold = subject
    start = about(np.zeros(3), np.eye(3), [0, 0, slices.start or 0])
    found, _ = bold_to_t1w(Volume(bold.data[:, :, slices], FAR_OFF @ bold.affine @ start), brain)
    assert within_a_tenth(np.linalg.inv(FAR_OFF) @ found, moved(head.linear, BRAIN_CENTRE))


@pytest.mark.parametrize(
    ("header", "reason"), [(UPSIDE_DOWN, "tissue maps"), (np.diag([-1.0, 1, 1, 1]), "left and right")]
)
def test_a_bold_with_a_wrong_header_is_caught(subject, header, reason):
    _, brain, bold = subject
    with pytest.raises(RegistrationError, match=reason):
        bold_to_t1w(Volume(bold.data, header @ bold.affine), brain)
