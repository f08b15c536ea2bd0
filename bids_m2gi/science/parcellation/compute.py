"""Where the tensors live and how work is spread, so that no result depends on the number of threads."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Item = TypeVar("Item")
Result = TypeVar("Result")

# On AMD processors torch's BLAS leaves AVX-512 unused, and its oneDNN is twice as fast at the same precision.
_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")


@dataclass(frozen=True)
class Compute:
    """A device, and a pool whose threads each run whole blocks of work. Make one with `computing`."""

    device: torch.device
    threads: int = 1
    pool: ThreadPoolExecutor | None = None

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return list(self.pool.map(function, items) if self.pool else map(function, items))

    def blocks(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """As `map`, for arithmetic: one block already fills a GPU, so there they run in turn."""
        return self.map(function, items) if self.on_cpu else [function(item) for item in items]

    def tensor(self, array: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
        return torch.as_tensor(array, dtype=dtype, device=self.device)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """On the CPU these come from NumPy, which asks for huge pages: seven times faster to fill."""
        if self.on_cpu:
            return torch.from_numpy(np.zeros(shape, dtype=str(dtype).removeprefix("torch.")))
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def free_bytes(self) -> int:
        """The card's free memory, with what torch holds in reserve."""
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached


@contextmanager
def computing(device: str = "cpu", threads: int = 1) -> Iterator[Compute]:
    """Full float32 products (no TF32), each on one thread. The caller's torch settings are put back afterwards."""
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    precisions, caller_threads = [backend.fp32_precision for backend in backends], torch.get_num_threads()
    for backend in backends:
        backend.fp32_precision = "ieee"
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            yield Compute(torch.device(device), threads, pool if threads > 1 else None)
    finally:
        torch.cuda.empty_cache()  # the next job on the card may be in another process
        torch.set_num_threads(caller_threads)
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision


def inner(left: Tensor, right: Tensor) -> Tensor:
    """The rows' inner products: `left rightᵀ`, (m, n), of float32 (m, d) and (n, d)."""
    if _ONEDNN and left.device.type == "cpu":
        return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right.contiguous(), None, "none", [], "")
    return left @ right.T


def membership(labels: Tensor, k: int) -> Tensor:
    """(atlases, k, voxels) ones and zeros from labels (atlases, voxels) in 0…k−1. A label of −1 is in no parcel."""
    members = torch.zeros((len(labels), k, labels.shape[1]), dtype=torch.float32, device=labels.device)
    return members.scatter_(1, labels.clamp(min=0)[:, None], (labels >= 0)[:, None].float())
