import numpy as np
import pytest
import torch
from atlas.literal import fisher_mean, fisher_z, series, with_coordinates
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist, squareform

from bids_m2gi.science.parcellation.compute import computing
from bids_m2gi.science.parcellation.fisher import fisher_tiles
from bids_m2gi.science.parcellation.gram import Gram
from bids_m2gi.science.parcellation.sampling import sample_targets


def averages(people, members, seeds, targets, threads=1):
    with computing(threads=threads) as compute:
        tiles = [tile.clone() for _, tile in fisher_tiles(people, np.array(members, bool), seeds, targets, compute)]
    return torch.cat(tiles, dim=2).numpy()


def runs(count, n_voxels, n_volumes=30, seed=0):
    rng = np.random.default_rng(seed)
    shared = rng.standard_normal((count, 1, n_volumes))
    return list((100 + shared + rng.standard_normal((count, n_voxels, n_volumes))).astype(np.float32))


def test_averages_are_the_literal_ones_across_tiles_blocks_and_chunks_of_people():
    data, seeds, targets = runs(10, 2200), np.arange(300), np.arange(2200)
    members = [[1] * 10, [1, 0] * 5]
    found = averages([[series(run)] for run in data], members, seeds, targets)
    assert np.abs(found[0] - fisher_mean(data, seeds, targets)).max() < 2e-6
    assert np.abs(found[1] - fisher_mean(data[::2], seeds, targets)).max() < 2e-6
    assert np.array_equal(found, averages([[series(run)] for run in data], members, seeds, targets, threads=3))


def test_500_subjects_at_r_095_do_not_overflow():
    angle = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    run = np.stack([np.cos(angle), np.cos(angle + np.arccos(0.95))])
    found = averages([[series(run)]] * 500, [[1] * 500], np.arange(1), np.arange(2))
    assert found[0, 0] == pytest.approx([1, 0.95], abs=1e-5)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 7), st.sampled_from([0, 3.3, np.nan, np.inf])), max_size=9))
def test_a_missing_voxel_is_left_out_of_its_means_and_is_never_a_zero(gaps):
    data, seeds, targets = runs(3, 8), np.arange(4), np.arange(2, 8)
    for person, voxel, value in gaps:
        data[person][voxel] = value
    found = averages([[series(run)] for run in data], [[1, 1, 1]], seeds, targets)
    np.testing.assert_allclose(found[0], fisher_mean(data, seeds, targets), atol=1e-5)


def test_a_person_with_two_runs_counts_once_and_needs_a_voxel_in_both():
    (first, other), (second,), voxels = runs(2, 6), runs(1, 6, n_volumes=50, seed=1), np.arange(6)
    second[5] = 0
    found = averages([[series(first, 60), series(second, 100)], [series(other, 7)]], [[1, 1]], voxels, voxels)
    own = (60 * fisher_z(first, voxels, voxels) + 100 * fisher_z(second, voxels, voxels)) / 160
    np.testing.assert_allclose(found[0], np.tanh(np.nanmean([own, fisher_z(other, voxels, voxels)], axis=0)), atol=1e-5)


@pytest.mark.parametrize("precise", [True, False])
def test_the_gram_matrix_gives_the_rows_distances_with_the_coordinates_at_their_share(precise):
    rng = np.random.default_rng(0)
    matrix, coordinates = (0.5 + 0.1 * rng.standard_normal((600, 2100))).astype(np.float32), rng.normal(9, 30, (600, 3))
    with computing() as compute:
        gram = Gram(600, compute, precise)
        gram.add(torch.tensor(matrix))
        gram.add_coordinates(coordinates, 0.2)
        distances = gram.into_distances().numpy()
    expected = squareform(pdist(with_coordinates(matrix.astype(float), coordinates, 0.2), "sqeuclidean"))
    np.testing.assert_allclose(distances, expected, rtol=5e-6)
    assert np.array_equal(distances, distances.T)


def test_an_entry_that_no_one_has_becomes_its_columns_mean():
    with computing() as compute:
        gram = Gram(3, compute, True)
        gram.add(torch.tensor([[0.2, np.nan], [np.nan, np.nan], [0.6, np.nan]]))
        assert gram.into_distances()[1].tolist() == pytest.approx([0.04, 0, 0.04])


def test_sampled_targets_stand_for_all_of_them_in_every_region():
    indices = np.argwhere(np.ones((30, 30, 30)))
    is_seed = indices[:, 1] < 5
    drawn, scales = sample_targets(indices, is_seed, 2000)
    assert len(set(drawn)) == 2000
    for region in (is_seed, ~is_seed, indices[:, 0] < 11, indices.sum(axis=1) > 50):
        assert np.square(scales[region[drawn]]).sum() == pytest.approx(region.sum(), rel=0.03)


def test_the_callers_torch_settings_come_back(tf32):
    with computing():
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
