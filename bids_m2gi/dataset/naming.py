"""BIDS names: reading them, and the one place that makes the outputs'. Paths are relative to a dataset's root."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path

Entities = dict[str, str]
"""A name's entities by their short keys, as in `{"sub": "01", "task": "rest"}`."""

_ORDER = (
    *("sub", "tpl", "ses", "cohort", "task", "acq", "ce", "rec", "dir", "run", "echo", "part"),
    *("hemi", "space", "split", "model", "atlas", "res", "den", "label", "stat", "desc"),
)


def parse(name: str) -> tuple[Entities, str, str]:
    """A file name's entities, suffix and extension."""
    stem, dot, extension = name.partition(".")
    *pairs, suffix = stem.split("_")
    return dict(pair.split("-", 1) for pair in pairs if "-" in pair), suffix, dot + extension


def stem(entities: Mapping[str, object]) -> str:
    """Entities joined in the order given."""
    return "_".join(f"{key}-{value}" for key, value in entities.items() if value is not None)


def _ordered(entities: Mapping[str, object]) -> dict[str, object]:
    return dict(sorted(entities.items(), key=lambda pair: _ORDER.index(pair[0]) if pair[0] in _ORDER else len(_ORDER)))


def without(entities: Mapping[str, str], *keys: str) -> Entities:
    """The entities, less these keys."""
    return {key: value for key, value in entities.items() if key not in keys}


def in_common(sources: Iterable[Entities]) -> Entities:
    """The entities on which all the sources agree."""
    first, *others = sources
    return {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}


def subject_file(source: Mapping[str, str], datatype: str, ending: str, **entities: object) -> Path:
    """`sub-01/[ses-1/]func/<source>_<entities>_<ending>`, where `ending` is as in `relmat.tsv`."""
    session = [f"ses-{source['ses']}"] if "ses" in source else []
    name = stem({**without(source, *entities), **_ordered(entities)})
    return Path(f"sub-{source['sub']}", *session, datatype, f"{name}_{ending}")


def person_file(subject: str, ending: str, datatype: str = "", **entities: object) -> Path:
    """A file of `sub-01` that belongs to no session or run."""
    return subject_file({"sub": subject.removeprefix("sub-")}, datatype, ending, **entities)


def group_file(ending: str, **entities: object) -> Path:
    """`group/[<entities>_]<ending>`."""
    return Path("group", "_".join(filter(None, [stem(_ordered(entities)), ending])))


def template_file(space: str, ending: str, **entities: object) -> Path:
    """`tpl-<space>/anat/tpl-<space>_<entities>_<ending>`."""
    return Path(f"tpl-{space}", "anat", f"{stem(_ordered({'tpl': space, **entities}))}_{ending}")


def view_entities(view: str) -> Entities:
    """The `atlas` and `stat` of the view `<atlas>_<stat>`."""
    atlas, _, stat = view.rpartition("_")
    return {"atlas": atlas, "stat": stat}


def sidecar_of(path: Path) -> Path:
    """The JSON file beside a data file."""
    return path.with_name(path.name.partition(".")[0] + ".json")


def as_label(text: str) -> str:
    """Text cut down to a BIDS label: accents dropped, and only ASCII letters and digits kept. May be empty."""
    return re.sub(r"[^A-Za-z0-9]", "", unicodedata.normalize("NFKD", text))


def is_rest(task: str) -> bool:
    """Whether a task's label names a resting state, as `rest`, `restingstate` and `restEO` do."""
    spelt_out = r"(?i:rest(ing)?(state)?|rsfmri)((?<=[a-z])[A-Z].*|(?i:\d.*|e[oc]|eyes.*|pre|post|open|closed))?"
    return re.fullmatch(rf"{spelt_out}|(?i:rs(\d+|e[oc])?)", task) is not None


def is_mni(space: str) -> bool:
    """Whether a space is one of the adult MNI152 templates, which agree to within a voxel or two."""
    return space.startswith("MNI152")


def voxel_files(source: Entities, resolution: int) -> tuple[Path, Path]:
    """A run's denoised voxel series on the analysis grid, and their mask."""
    series, mask = (
        subject_file(source, "func", end, res=resolution, desc="denoised") for end in ("voxels.npy", "mask.nii.gz")
    )
    return series, mask
