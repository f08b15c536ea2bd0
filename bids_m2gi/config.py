"""The settings, in small frozen sections. Each option's flags, default and help stand here, once."""

import math
from collections.abc import Callable, Iterator
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any

from bids_m2gi.resources import DEVICES, available_mb

DEFAULT_ATLASES = ("Brodmann", "Dosenbach160", "Power264")
GROUP_STEPS = ("average", "atlas", "compare", "template", "augment")


@dataclass(frozen=True)
class Number:
    """Reads a number within closed bounds."""

    kind: type
    low: float
    high: float = math.inf

    def __call__(self, text: str) -> Any:
        noun = "a whole number" if self.kind is int else "a number"
        span = f"from {self.low:g} to {self.high:g}" if self.high < math.inf else f"of at least {self.low:g}"
        try:
            value = self.kind(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and self.low <= value <= self.high):
            raise ValueError(f"'{text}' is not {noun} {span}.")
        return value


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _without(prefix: str) -> Callable[[str], str]:
    return lambda text: text.strip().removeprefix(prefix)


def _auto_or_count(text: str) -> int | str:
    return "auto" if text.casefold() == "auto" else Number(int, 0)(text)


def _megabytes(text: str) -> int:
    number = text.upper().removesuffix("B")
    scale = {"M": 1, "G": 1024, "T": 1024**2}.get(number[-1:])
    return max(1, int(Number(float, 0)(number[:-1] if scale else number) * (scale or 1)))


def option(default: Any, help: str, read: Callable[[str], Any] = str, **how: Any) -> Any:
    """A setting that is also an option, whose flag is the field's name.

    `how` may hold `many` (a list), `choices`, `aliases`, `metavar`, and `shown` (the default, in words).
    """
    return field(default=default, metadata={"help": help, "read": read, **how})


def _file(help: str, metavar: str = "FILE", **how: Any) -> Any:
    return option(() if how.get("many") else None, help, _path, metavar=metavar, is_path=True, **how)


def _labels(help: str, prefix: str, **how: Any) -> Any:
    return option((), help, _without(prefix), many=True, metavar="LABEL", **how)


@dataclass(frozen=True)
class Selection:
    """Selection"""

    participant_label: tuple[str, ...] = _labels("Subjects, with or without sub-.", "sub-", shown="all")
    session_label: tuple[str, ...] = _labels("Sessions of the functional runs.", "ses-", shown="all")
    task_id: tuple[str, ...] = _labels(
        "Tasks. Naming several pools them.", "task-", shown="rest where there is any, else each task apart"
    )
    space: str | None = option(None, "The template space to read.", metavar="LABEL", shown="an MNI152 space")
    bids_filter_file: Path | None = _file("A JSON file of entity filters under 'bold', 't1w' and 'dwi'.")


@dataclass(frozen=True)
class Inputs:
    """Other inputs"""

    derivatives: tuple[Path, ...] = _file(
        "More datasets: fMRIPrep outputs, connectomes or atlases.", "PATH", many=True, aliases=("-d",)
    )
    fs_subjects_dir: Path | None = _file(
        "FreeSurfer's subjects folder.", "PATH", shown="sourcedata/freesurfer or ../freesurfer"
    )
    participants_file: Path | None = _file(
        "The table of groups and covariates.", shown="participants.tsv of the input or of its raw dataset"
    )


@dataclass(frozen=True)
class Denoising:
    """Denoising"""

    denoise_strategy: str = option(
        "simple", "Confounds: simple, simple+gsr, acompcor, 36P, none, or a JSON file.", metavar="NAME"
    )
    fd_thresh: float = option(
        0.5, "Censor volumes whose framewise displacement is above this; 0 is off.", Number(float, 0), metavar="MM"
    )
    dummy_scans: int | str = option(
        "auto", "Volumes to drop from the start; auto drops the non-steady-state ones.", _auto_or_count, metavar="N"
    )
    min_time: float = option(120.0, "Leave out a run that keeps less than this.", Number(float, 0), metavar="SECONDS")
    lower_bpf: float = option(0.01, "The band-pass filter's lower edge; 0 is none.", Number(float, 0), metavar="HZ")
    upper_bpf: float = option(0.1, "The band-pass filter's upper edge; 0 is none.", Number(float, 0), metavar="HZ")
    disable_bandpass_filter: bool = option(False, "Do not filter.")
    smoothing: float = option(4.0, "FWHM for the voxel series; 0 is off.", Number(float, 0, 30), metavar="MM")


@dataclass(frozen=True)
class Parcels:
    """Parcels"""

    atlases: tuple[str, ...] = option(
        (),
        "Brodmann, Dosenbach160, Power264, Schaefer100 to Schaefer1000, Craddock200, a NIfTI path, "
        "or a label in a -d dataset.",
        many=True,
        metavar="ATLAS",
        shown=f"{' '.join(DEFAULT_ATLASES)}; of ready parcels, all",
    )
    download_atlases: bool = option(False, "Let nilearn download Schaefer's or Craddock's atlas.")
    min_coverage: float = option(
        0.5, "A parcel with a smaller share of usable voxels is n/a.", Number(float, 0, 1), metavar="SHARE"
    )


@dataclass(frozen=True)
class Networks:
    """Networks"""

    connectivity: tuple[str, ...] = option(
        ("pearson",), "The kinds of correlation.", many=True, choices=("pearson", "partial")
    )
    morphology: tuple[str, ...] = option(
        ("thickness",),
        "FreeSurfer's measures to make networks of.",
        many=True,
        choices=("thickness", "area", "volume", "curvature"),
    )
    separate_hemispheres: bool = option(False, "Keep the hemispheres apart in those networks (DK68, not DK34).")
    density: tuple[float, ...] = option(
        (0.2,),
        "The share of edges that a graph keeps. Several add the area under the curve.",
        Number(float, 0.001, 1),
        many=True,
        metavar="SHARE",
    )
    n_nulls: int = option(100, "Rewired graphs for small world and rich club; 0 is off.", Number(int, 0, 100_000))


@dataclass(frozen=True)
class Groups:
    """Groups"""

    group_column: str | None = option(None, "The column that holds the groups.", metavar="COLUMN", shown="group")
    reference_group: str | None = option(
        None, "The group that the others are compared with.", metavar="GROUP", shown="the controls, else the first"
    )
    covariates: tuple[str, ...] = option((), "Columns to adjust the comparison for.", many=True, metavar="COLUMN")
    site_column: str | None = option(None, "Adjust for this column, and permute within it.", metavar="COLUMN")
    n_permutations: int = option(5000, "Permutations for each test.", Number(int, 19, 1_000_000))
    nbs_threshold: float = option(
        3.1, "The t above which an edge enters the network-based statistic.", Number(float, 0.1), metavar="T"
    )
    steps: tuple[str, ...] = option(GROUP_STEPS, "The group steps to run.", many=True, choices=GROUP_STEPS)


@dataclass(frozen=True)
class Parcellation:
    """Atlas"""

    seed_mask: Path | None = _file("The voxels to parcellate.", shown="Brodmann areas 17, 18 and 19")
    target_mask: Path | None = _file("The voxels that the seeds are correlated with.", shown="grey matter")
    resolution: int = option(
        3, "The voxel size of the analysis grid, set at the participant level.", Number(int, 1, 12), metavar="MM"
    )
    n_parcels: tuple[int, ...] = option(
        tuple(range(2, 11)),
        "The numbers of parcels. Those of the reference atlases inside the seed mask are added.",
        Number(int, 2, 200),
        many=True,
    )
    spatial_weight: float = option(
        0.01, "The coordinates' share of the variance that is clustered.", Number(float, 0, 0.99), metavar="SHARE"
    )
    n_splits: int = option(10, "Random splits into halves, for the atlases' scores; 0 is off.", Number(int, 0, 1000))
    split_targets: int | None = option(
        None,
        "Targets that the halves' atlases are learnt from; 0 is all of them.",
        Number(int, 0),
        shown="4,096, or more for a small seed mask",
    )
    save_voxel_matrix: bool = option(False, "Also write each cohort's seed-by-target matrix (about 1.5 GB each).")


@dataclass(frozen=True)
class Templates:
    """Template"""

    cbt_model: str = option("pooling", "The template's model.", choices=("pooling", "paper"))
    cbt_views: tuple[str, ...] = option(
        (), "The views to integrate.", many=True, metavar="VIEW", shown="whole-brain views and the recommended atlas"
    )
    cbt_sampling: str = option(
        "kmeans", "How subjects are drawn for the centeredness loss.", choices=("kmeans", "hierarchical", "random")
    )
    cbt_ablations: bool = option(False, "Also score the paper's six variants.")
    cbt_folds: int = option(5, "Cross-validation folds; 0 is off.", Number(int, 0, 100))
    template_from: Path | None = _file("Apply the template in this output folder, and train none.", "OUTPUT_DIR")
    n_augmented: int | None = option(
        None, "Synthetic subjects to write.", Number(int, 0, 1_000_000), shown="as many as real ones"
    )


@dataclass(frozen=True)
class Running:
    """Running"""

    nprocs: int | None = option(
        None, "Cores to use.", Number(int, 1), aliases=("--n-cpus", "--n_cpus"), shown="those allocated"
    )
    omp_nthreads: int | None = option(None, "The most threads for one job.", Number(int, 1), shown="--nprocs")
    mem_mb: int | None = option(None, "Memory to keep to, in MB or as 8G.", _megabytes, metavar="MB", shown="allocated")
    device: str = option("auto", "Where atlases and templates are computed.", choices=DEVICES)
    plugin: Path | None = _file(
        "A nipype plugin file (YAML), to spread jobs over a cluster.", aliases=("--use-plugin",)
    )
    work_dir: Path | None = _file("For intermediate files.", "PATH", aliases=("-w",), shown="OUTPUT_DIR/.work")
    random_seed: int = option(0, "Seeds all that is random.", Number(int, 0))
    skip_bids_validation: bool = option(
        False, "Do not validate a raw dataset.", aliases=("--skip-bids-validator", "--skip_bids_validator")
    )
    verbose: bool = option(False, "Log each job with its time, and the traceback of an error.", aliases=("-v",))

    @property
    def most_mb(self) -> float:
        """What one job may need. On a cluster, this machine's memory is no limit."""
        return self.mem_mb or (math.inf if self.plugin else available_mb())


@dataclass(frozen=True)
class Config:
    """One invocation. `given` names the options that the user set."""

    bids_dir: Path
    output_dir: Path
    level: str
    selection: Selection = Selection()
    inputs: Inputs = Inputs()
    denoising: Denoising = Denoising()
    parcels: Parcels = Parcels()
    networks: Networks = Networks()
    groups: Groups = Groups()
    atlas: Parcellation = Parcellation()
    template: Templates = Templates()
    running: Running = Running()
    given: frozenset[str] = frozenset()


def sections() -> Iterator[tuple[str, Any, tuple[Field, ...]]]:
    """The name, the class and the options of each of a Config's sections."""
    for section in fields(Config):
        if hasattr(section.default, "__dataclass_fields__"):
            kind: Any = type(section.default)
            yield section.name, kind, fields(kind)


def flag(name: str) -> str:
    """The command-line spelling of a setting."""
    return "--" + name.replace("_", "-")
