import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_m2gi.science.preprocessing.motion import Motion, estimate_motion
from bids_m2gi.science.preprocessing.resampling import mostly_seen, resample
from bids_m2gi.science.preprocessing.timing import correct_slice_timing, count_non_steady
from bids_m2gi.science.preprocessing.transforms import moved, rigid, rigid_parameters
from bids_m2gi.science.preprocessing.volume import Volume
from bids_m2gi.simulate.raw import BRAIN_CENTRE, SOURCES, Head, Truth, simulate_bold


def moving_head(parameters, voxel=4.0):
    rng = np.random.default_rng(0)
    head = Head.random(rng)
    poses = np.array([rigid(row, moved(head.linear, BRAIN_CENTRE)) for row in parameters])
    return poses, *simulate_bold(Truth(head, poses, rng.normal(size=(len(SOURCES), len(poses)))), voxel, rng)


@given(st.lists(st.floats(-1, 1), min_size=6, max_size=6))
def test_parameters_survive_the_matrix(values):
    centre = np.array([10.0, -20, 30])
    assert rigid_parameters(rigid(np.array(values), centre), centre) == pytest.approx(values, abs=1e-9)


def test_a_positive_turn_about_x_lifts_the_nose():
    nose = moved(rigid(np.array([0, 0, 0, np.pi / 2, 0, 0]), np.zeros(3)), np.array([0.0, 90, 0]))
    assert nose == pytest.approx([0, 0, 90])


@pytest.mark.parametrize("storage", ["RAS", "LAS"])
def test_motion_comes_back_within_a_tenth_with_its_signs(storage):
    units = np.array([1, 1, 1, *np.radians([1, 1, 1])])
    planted = np.vstack([np.zeros((6, 6)), 2 * np.eye(6), [0.2, -0.3, 0.1, -0.2, 0.1, 0.3], [-8, 6, 7, 9, -7, 8]])
    poses, series, affine = moving_head(planted * units)
    if storage == "LAS":
        flip = np.diag([-1.0, 1, 1, 1])
        flip[0, 3] = len(series) - 1
        series, affine = series[::-1], affine @ flip
    motion = estimate_motion(series, affine)
    expected = np.array([rigid_parameters(pose, motion.centre) for pose in poses])
    assert np.abs((motion.parameters - expected) / units).max() < 0.1
    assert np.diag(motion.parameters[6:12] / units) == pytest.approx(2, abs=0.1)


def test_blank_bright_and_spoilt_volumes_do_not_pass_for_motion():
    _, series, affine = moving_head(np.zeros((8, 6)))
    series[..., 0] *= 1.5
    series[..., 3] = 0
    series[5:15, 10:20, 15:22, 5] *= 0.7
    parameters = estimate_motion(series, affine, n_non_steady=1).parameters
    assert np.abs(parameters[:, :3]).max() < 0.1
    assert np.degrees(np.abs(parameters[:, 3:]).max()) < 0.1


def test_resampling_follows_the_head():
    ramp = np.indices((10, 10, 10))[0].astype(np.float32)
    series = np.stack([ramp, ramp - 1.5], axis=-1)  # the head has gone 3 mm to the right
    motion = Motion(np.array([np.eye(4), rigid(np.array([3.0, 0, 0, 0, 0, 0]), np.zeros(3))]), np.zeros(3))
    affine, points = np.diag([2.0, 2, 2, 1]), np.array([[8.0, 18], [8, 8], [8, 8]])
    assert resample(series, affine, motion, points)[0] == pytest.approx([4, 4])
    assert mostly_seen(Volume(ramp, affine), motion, points).tolist() == [True, False]


@pytest.mark.parametrize("axis", [0, 2])
def test_slice_timing_gives_every_slice_the_same_wave(axis):
    onsets, frames = np.array([0, 1, 0.5, 1.5]), 2.0 * np.arange(60)
    series = np.moveaxis(np.sin(0.4 * (frames + onsets[:, None, None, None])) * np.ones((4, 2, 2, 1)), 0, axis)
    assert correct_slice_timing(series, onsets, axis, 2.0) == 0.75
    assert np.abs(series - np.sin(0.4 * (frames + 0.75)))[..., 2:-2].max() < 0.005


@pytest.mark.parametrize("n_bright", [0, 1, 3])
def test_only_leading_outliers_are_non_steady(n_bright):
    series = np.random.default_rng(0).normal(1000, 10, (6, 6, 6, 60))
    series[..., :n_bright] *= 1.1
    series[..., 20] *= 1.2
    assert count_non_steady(series) == n_bright
