"""The cores, the memory and the card that this process may use: its container's or job's, not its host's."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bids_m2gi.errors import UsageError, suggest

DEVICES = ("auto", "cpu", "cuda")
CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's control groups and their parents, in both versions of the hierarchy."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (CGROUPS / controllers / part for part in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The limits in these files. No limit is written as `max` or -1."""
    words = [word for name in names if (folder / name).is_file() for word in (folder / name).read_text().split()]
    return [int(word) for word in words if word.isdigit()]


def _variables(*names: str) -> list[int]:
    values = [os.environ.get(name, "") for name in names]
    return [int(value) for value in values if value.isdigit() and int(value) > 0]


def available_cpus() -> int:
    """The least of the CPU affinity, the control group's quota and the scheduler's allocation."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _cgroup_folders("cpu"):
        quota = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            limits.append(math.ceil(quota[0] / quota[1]))
    limits += _variables("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NSLOTS", "PBS_NUM_PPN", "LSB_DJOB_NUMPROC")
    return min(limits)


def available_mb() -> int:
    """The least of 90% of the machine's memory, the control group's limit and the scheduler's allocation."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * 9 // 10 // 2**20]
    for folder in _cgroup_folders("memory"):
        limits += [limit // 2**20 for limit in _numbers(folder, "memory.max", "memory.limit_in_bytes")]
    limits += _variables("SLURM_MEM_PER_NODE")
    limits += [each * cpus for each in _variables("SLURM_MEM_PER_CPU") for cpus in _variables("SLURM_CPUS_ON_NODE")]
    return min(limits)


def choose_device(request: str) -> str:
    """`cpu` or `cuda`, for a request that may also be `auto`."""
    if request not in DEVICES:
        raise UsageError(f"There is no device '{request}'. {suggest(str(request), DEVICES)}")
    if request == "cpu":
        return "cpu"
    import torch

    if torch.cuda.is_available():
        return "cuda"
    if request == "auto":
        return "cpu"
    cause = "no CUDA card is visible" if torch.version.cuda else "this build of torch has no CUDA"
    raise UsageError(
        f"--device cuda was asked for, but {cause}. Use --device cpu, or a CUDA build of torch with a card "
        "(docker run --gpus all, apptainer run --nv)."
    )


@contextmanager
def thread_limit(threads: int) -> Iterator[None]:
    """Hold the numerical libraries, loaded or yet to be loaded, to this many threads."""
    from threadpoolctl import threadpool_limits

    before = {name: os.environ.get(name) for name in _THREAD_VARIABLES}
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(threads)))
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(threads)
    try:
        with threadpool_limits(threads):
            yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
