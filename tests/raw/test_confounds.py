import numpy as np
import pytest
from scipy import fft

from bids_m2gi.science.preprocessing import confounds as c
from bids_m2gi.science.preprocessing.motion import Motion
from bids_m2gi.science.preprocessing.transforms import moved, rigid

CENTRE = np.array([5.0, -20, 10])


def motion_of(parameters):
    return Motion(np.array([rigid(row, CENTRE) for row in parameters]), CENTRE)


@pytest.fixture
def series():
    return np.random.default_rng(0).normal(500, 5, (400, 150))


def test_framewise_displacement_is_powers():
    parameters = np.array([[0, 0, 0, 0, 0, 0], [0.1, -0.2, 0, 0.002, 0, -0.004]])
    assert c.framewise_displacement(parameters) == pytest.approx([np.nan, 0.6], nan_ok=True)


def test_rmsd_is_that_of_points_in_a_ball():
    rng = np.random.default_rng(0)
    motion = motion_of(rng.normal(0, [1, 1, 1, 0.02, 0.02, 0.02], (2, 6)))
    points = rng.uniform(-80, 80, (3, 200_000))
    points = points[:, np.linalg.norm(points, axis=0) < 80] + CENTRE[:, None]
    before, after = (moved(matrix, points) for matrix in motion.reference_to_volume)
    assert c.rmsd(motion)[1] == pytest.approx(np.sqrt(np.sum((after - before) ** 2, axis=0).mean()), rel=0.01)


def test_dvars_of_white_noise(series):
    plain, standard = c.dvars(series)
    assert np.nanmean(plain) == pytest.approx(5 * np.sqrt(2) * 1000 / 500, rel=0.01)
    assert np.nanmean(standard) == pytest.approx(1, abs=0.03)


def test_cosines_are_the_slow_rows_of_the_dct():
    assert c.cosines(150, 2.0) == pytest.approx(fft.dct(np.eye(150), norm="ortho", axis=0)[1:4])
    assert c.cosines(50, 2.0).shape == (0, 50)


def test_compcor_finds_a_shared_signal_and_not_the_drift(series):
    drifts, shared = c.cosines(150, 2.0), np.sin(np.arange(150))
    components = c.compcor(series + 10 * shared + 900 * drifts[0], drifts)
    assert abs(np.corrcoef(components[0][0], shared)[0, 1]) > 0.99
    assert components[-1][1]["CumulativeVarianceExplained"] >= 0.5


def test_columns_have_fmripreps_names(series, real_data):
    table = next(real_data.glob("samples/confounds/fmriprep-25*/*.tsv"))
    theirs = set(table.read_text().splitlines()[0].split("\t"))
    rows = np.arange(400)
    columns, _ = c.confounds(series, rows < 20, rows > 387, motion_of(np.zeros((150, 6))), 2.0, 0)
    assert {name for name in columns if "comp_cor" not in name or name.endswith("00")} <= theirs


def test_non_steady_volumes_are_marked_and_kept_out_of_compcor(series):
    rows, motion = np.arange(400), motion_of(np.zeros((150, 6)))
    columns, entries = c.confounds(series, rows < 20, rows > 387, motion, 2.0, 2)
    series[:, :2] *= 3
    again, _ = c.confounds(series, rows < 20, rows > 387, motion, 2.0, 2)
    assert np.array_equal(columns["a_comp_cor_00"], again["a_comp_cor_00"])
    assert np.flatnonzero(columns["non_steady_state_outlier01"]).tolist() == [1]
    assert again["white_matter"] == pytest.approx(series[:20].mean(axis=0))
    assert {entry["Mask"] for entry in entries.values()} == {"CSF", "WM", "combined"}
    assert all(c.meaning(name) for name in columns.keys() - entries.keys())
