import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import bids_m2gi
from bids_m2gi.science.parcellation.compute import Compute
from bids_m2gi.simulate.voxels import VoxelCohort


def learn(device, n_subjects=4, resolution=12):
    cohort = VoxelCohort("gradients", resolution=resolution)
    images = [cohort.image(subject) for subject in range(n_subjects)]
    images[0].dataobj[:, :5] = 0
    return bids_m2gi.parcellate(images, cohort.seeds, cohort.targets, [3, 14], n_splits=1, device=device, nprocs=1)


class NoStrays(TorchDispatchMode):
    """Fails on any operation with a tensor that was made on the default device."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        strays = [own for own in tree_leaves((args, kwargs)) if isinstance(own, torch.Tensor) and own.is_meta]
        assert not strays, f"{function} was given a tensor that names no device"
        return function(*args, **(kwargs or {}))


def test_every_tensor_on_the_cards_path_names_its_device(monkeypatch):
    """The card's path runs on the CPU, with `meta` as the default device. A tensor from NumPy would be stray too."""
    expected = learn("cpu")
    monkeypatch.setattr(Compute, "on_cpu", False)
    monkeypatch.delattr(torch, "from_numpy")
    with torch.device("meta"), NoStrays():
        found = learn("cpu")
        with pytest.raises(AssertionError, match="names no device"):
            torch.ones(2, device="cpu") + torch.ones(2)
    for label, image in expected.items():
        assert np.array_equal(image.dataobj, found[label].dataobj)
    np.testing.assert_allclose(found.scores["value"], expected.scores["value"], atol=1e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA card")
def test_the_card_gives_the_cpus_atlases_and_scores_even_if_the_caller_allows_tf32(tf32):
    on_cpu, on_card = learn("cpu", 6, 5), learn("cuda", 6, 5)
    for label, image in on_cpu.items():
        ours, theirs = np.asarray(image.dataobj), np.asarray(on_card[label].dataobj)
        assert adjusted_rand_score(ours[ours > 0], theirs[ours > 0]) >= 0.99
    learnt = on_cpu.scores["method"].isin(["kmeans", "ward"]) & (on_cpu.scores["k"] == 3)
    np.testing.assert_allclose(on_card.scores["value"][learnt], on_cpu.scores["value"][learnt], atol=1e-4)
