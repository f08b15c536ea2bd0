"""Finding the atlas that a user names: bundled, fetched by nilearn, a file, or in a BIDS dataset."""

import re
from collections.abc import Sequence
from pathlib import Path

from bids_m2gi.config import DEFAULT_ATLASES
from bids_m2gi.dataset.atlases import BRODMANN, AtlasSource
from bids_m2gi.dataset.files import require
from bids_m2gi.dataset.naming import as_label, is_mni, parse
from bids_m2gi.errors import MissingInputError, UsageError, suggest

SCHAEFER_SIZES = range(100, 1001, 100)
CRADDOCK_SIZES = (*range(10, 301, 10), *range(350, 951, 50))
"""The volumes of Craddock's file, by the number of parcels that was asked of each."""
_STANDARD = (
    *DEFAULT_ATLASES,
    *(f"Schaefer{size}" for size in SCHAEFER_SIZES),
    *(f"Craddock{size}" for size in CRADDOCK_SIZES),
)
_ATLAS_FOLDERS = ("tpl-*", "atlas-*", "atlases", "sourcedata/atlases")


def find_atlas(name: str, space: str, datasets: Sequence[Path] = (), download: bool = False) -> AtlasSource:
    """The atlas `name` for data in `space`. The network is used only with `download`."""
    if name.endswith((".nii", ".nii.gz")):
        image = require(Path(name).expanduser().absolute())
        entities = parse(image.name)[0]
        label = entities.get("atlas") or entities.get("seg") or re.sub(r"(_dseg)?\.nii(\.gz)?$", "", image.name)
        return _from_file(as_label(label)[:80] or "custom", image, space)
    held = _images_in(datasets)
    if name in held:
        return _from_file(name, min(held[name], key=lambda image: _distance(image, space)), space)
    label = {known.casefold(): known for known in _STANDARD}.get(name.casefold(), "")
    if not label:
        raise UsageError(
            f"--atlases: there is no atlas '{name}', here or in a -d dataset. {suggest(name, [*held, *_STANDARD])}"
        )
    if not is_mni(space):
        raise UsageError(f"{label} lies in MNI152 space, and the data in {space}. Give --atlases your own, in {space}.")
    if label in DEFAULT_ATLASES:
        return AtlasSource(label, BRODMANN if label == "Brodmann" else None)
    return _fetched(label, download)


def _images_in(datasets: Sequence[Path]) -> dict[str, list[Path]]:
    images: dict[str, list[Path]] = {}
    for dataset in datasets:
        nested = [image for folder in _ATLAS_FOLDERS for image in dataset.glob(f"{folder}/**/*_dseg.nii*")]
        for image in sorted([*dataset.glob("*_dseg.nii*"), *nested]):
            if label := parse(image.name)[0].get("atlas"):
                images.setdefault(label, []).append(image)
    return images


def _space_of(image: Path) -> str | None:
    entities = parse(image.name)[0]
    return entities.get("space") or entities.get("tpl")


def _distance(image: Path, space: str) -> tuple[bool, bool]:
    return _space_of(image) != space, not is_mni(_space_of(image) or "")


def _from_file(label: str, image: Path, space: str) -> AtlasSource:
    own = _space_of(image) or space
    if own != space and not (is_mni(own) and is_mni(space)):
        raise UsageError(f"{image} lies in {own}, and the data in {space}. Give an atlas in {space}.")
    return AtlasSource(label, image, _label_table(image))


def _label_table(image: Path) -> Path | None:
    """The table of the same name, or else one that the image inherits."""
    for ending in (".tsv", ".csv"):
        if (table := image.with_name(re.sub(r"\.nii(\.gz)?$", ending, image.name))).exists():
            return table
    entities = parse(image.name)[0].items()
    tables = [table for folder in list(image.parents)[:3] for table in sorted(folder.glob("*atlas-*_dseg.tsv"))]
    return next((table for table in tables if parse(table.name)[0].items() <= entities), None)


def _fetched(label: str, download: bool) -> AtlasSource:
    from nilearn import datasets
    from nilearn.datasets.utils import get_data_dirs

    size = int(label[8:])
    is_schaefer = label.startswith("Schaefer")
    stem = f"schaefer_2018/Schaefer2018_{size}Parcels_7Networks_order"
    files = (
        [f"{stem}.txt", f"{stem}_FSLMNI152_1mm.nii.gz"] if is_schaefer else ["craddock_2012/tcorr05_2level_all.nii.gz"]
    )
    cache = next((home for home in get_data_dirs() if all(Path(home, file).exists() for file in files)), None)
    if cache is None and not download:
        raise MissingInputError(
            f"The atlas {label} has not been downloaded. Add --download-atlases once, on a machine with a network, "
            "or set NILEARN_DATA to a nilearn cache that has it."
        )
    try:
        if is_schaefer:
            atlas = datasets.fetch_atlas_schaefer_2018(size, data_dir=cache, verbose=0)
            return AtlasSource(label, Path(atlas.maps), names=tuple(atlas.labels[1:]))
        atlas = datasets.fetch_atlas_craddock_2012(data_dir=cache, verbose=0, homogeneity="temporal", grp_mean=False)
        return AtlasSource(label, Path(atlas.maps), volume=CRADDOCK_SIZES.index(size))
    except OSError as error:
        raise MissingInputError(
            f"The atlas {label} could not be downloaded ({error}). Check the network, and that NILEARN_DATA names "
            "a folder that can be written."
        ) from None
