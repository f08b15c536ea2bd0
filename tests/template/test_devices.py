"""Both models keep their tensors on the chosen device, and a card gives what the CPU gives."""

import numpy as np
import pytest
import torch
from template.planted_cohorts import simulate, with_gaps
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bids_m2gi.science.cbt.evaluation import evaluate
from bids_m2gi.science.cbt.fit import Recipe
from bids_m2gi.science.cbt.model import Schedule
from bids_m2gi.science.cbt.state import restore_template, state_of
from bids_m2gi.science.cbt.template import train_template

SHORT = Schedule(1e-4, epochs=2, patience=2, autoencoder_epochs=1)
TRAINING, HELD = np.arange(16), np.arange(16, 20)
needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA card")


class PretendCard(TorchFunctionMode):
    """Holds CPU tensors to a card's rules: those made with no device, or by `cpu()`, count as the host's."""

    CROSSING = frozenset({"copy_", "__set__", "__getitem__", "_has_compatible_shallow_copy_type"})

    def __init__(self):
        super().__init__()
        self.host = {}

    def mark(self, result):
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.numel():
                self.host[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.numel()]
        on_host = [x.untyped_storage().data_ptr() in self.host for x in tensors]
        if name == "cpu":
            return self.mark(args[0].clone())
        if name == "to" and any(on_host) and isinstance(args[1], str | torch.device):
            return args[0].clone()
        assert name not in ("numpy", "__array__") or all(on_host), "NumPy was handed a tensor on the card"
        stray = any(host and x.ndim for host, x in zip(on_host, tensors, strict=True))
        assert all(on_host) or not stray or name in self.CROSSING, f"{name} mixes the host's tensors with the card's"
        result = function(*args, **kwargs)
        if kwargs.get("device") is not None:
            return result.clone() if name == "as_tensor" else result
        return self.mark(result) if all(on_host) else result


@pytest.fixture
def pretend_card(monkeypatch):
    card, from_numpy = PretendCard(), torch.from_numpy
    monkeypatch.setattr(torch, "from_numpy", lambda array: card.mark(from_numpy(array)))
    return card


def whole_job(recipe):
    cohort = with_gaps(simulate(20))
    template = train_template(cohort, recipe, "control", TRAINING)
    template = restore_template(*state_of(template), recipe.device)
    assert len(template.makeup()) and len(template.sample(2)) == 2
    scores = evaluate(template, cohort, HELD, TRAINING)["value"].to_numpy()
    return template, scores, template.deviation(cohort)["deviation"].to_numpy(), template.reconstruct(cohort).views


@pytest.mark.parametrize(
    "mistake", [lambda x: x + torch.ones(2), lambda x: x * torch.from_numpy(np.ones(2)), np.asarray]
)
def test_the_pretend_card_catches_a_stray_tensor(pretend_card, mistake):
    with pretend_card, pytest.raises(AssertionError):
        mistake(torch.ones(2, device="cpu"))


@pytest.mark.parametrize("model", ["pooling", "paper"])
def test_no_tensor_strays_from_the_device(pretend_card, model):
    import bids_m2gi.science.cbt.paper  # noqa: F401

    with pretend_card:
        _, scores, _, _ = whole_job(Recipe(model, schedule=SHORT))
    assert np.isfinite(scores).all()


@needs_card
def test_the_default_model_is_the_same_on_a_card():
    (_, *ours, views), (_, *theirs, others) = (whole_job(Recipe(device=device)) for device in ("cpu", "cuda"))
    for first, second in zip([*ours, *views.values()], [*theirs, *others.values()], strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-2, atol=1e-2)


@needs_card
@pytest.mark.parametrize("model", ["pooling", "paper"])
def test_a_card_repeats_itself_and_its_model_runs_on_the_cpu(model):
    first, second = (whole_job(Recipe(model, device="cuda", schedule=SHORT))[0] for _ in range(2))
    cohort, on_cpu = simulate(5, seed=1), restore_template(*state_of(first), "cpu")
    assert first.model.device.type == "cuda"
    np.testing.assert_array_equal(first.encode(cohort), second.encode(cohort))
    np.testing.assert_allclose(first.encode(cohort), on_cpu.encode(cohort), atol=1e-4)
