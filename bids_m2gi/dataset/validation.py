"""The official BIDS validator, run offline on the chosen subjects of a raw dataset."""

import os
import subprocess
from collections import defaultdict
from collections.abc import Collection
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import orjson

from bids_m2gi.errors import InvalidDatasetError, M2giError, listing

SKIP = "--skip-bids-validation"
MOST_SHOWN = 10


def validate(dataset: Path, subjects: Collection[str]) -> None:
    """Raise InvalidDatasetError for errors in these subjects (`sub-01`) or in the dataset's top-level files."""
    with TemporaryDirectory(prefix="m2gi-") as scratch:
        view = Path(scratch, "dataset")
        _link(dataset, subjects, view)
        report = _run_validator(view, Path(scratch))["issues"]
    places = defaultdict(list)
    for issue in report["issues"]:
        if issue["severity"] == "error" and _matters(issue, dataset):
            detail = f" ({issue['subCode']})" if issue.get("subCode") else ""
            places[issue["code"]].append(issue.get("location", "/").lstrip("/") + detail)
    lines = [
        f"  {code} in {listing(sorted(set(where)), most=3)}: {_first_sentence(report['codeMessages'].get(code, ''))}"
        for code, where in sorted(places.items())[:MOST_SHOWN]
    ]
    if lines:
        remedy = f"Correct that (bids-validator-deno gives the full report), or run with {SKIP}."
        raise InvalidDatasetError("\n".join([f"{dataset} is not valid BIDS:", *lines, remedy]))


def _link(dataset: Path, subjects: Collection[str], view: Path) -> None:
    """Make `view` a dataset of links to the top-level files and to these subjects' files, so that no other is walked.

    Each file gets a link of its own: through a linked folder, the validator would look for DataLad's store in `view`.
    """
    for folder, subfolders, names in os.walk(dataset.absolute(), followlinks=True):
        inside = Path(folder).relative_to(dataset.absolute())
        subfolders[:] = [name for name in subfolders if (name[0] != "." if inside.parts else name in subjects)]
        (view / inside).mkdir()
        for path in (Path(folder, name) for name in names):
            if path.exists():
                (view / inside / path.name).symlink_to(path)
            elif inside.parts:  # not fetched: DataLad's own link tells the validator that the file exists
                (view / inside / path.name).symlink_to(path.readlink())


def _run_validator(dataset: Path, scratch: Path) -> dict[str, Any]:
    """Deno may only read files: it gets no network, and its cache goes in `scratch` instead of the home folder."""
    from deno import find_deno_bin

    script = files("bids_validator_deno") / "bids-validator.js"
    deno = [os.fsdecode(find_deno_bin()), "run", "--no-prompt", "--no-config", "--allow-read", "--allow-env"]
    done = subprocess.run(
        [*deno, str(script), str(dataset), "--format", "json", "--ignoreWarnings"],
        env=os.environ | {"DENO_DIR": str(scratch / "deno"), "DENO_NO_UPDATE_CHECK": "1", "NO_COLOR": "1"},
        cwd=scratch,
        capture_output=True,
        check=False,
    )
    try:
        return orjson.loads(done.stdout.splitlines()[-1])
    except (IndexError, orjson.JSONDecodeError):
        cause = " ".join(done.stderr.decode(errors="replace").split())[:300]
        raise M2giError(
            f"The BIDS validator stopped with status {done.returncode} ({cause}). Run with {SKIP}."
        ) from None


def _matters(issue: dict[str, Any], dataset: Path) -> bool:
    """Not so for what the view leaves out, nor for unfetched files: one that is needed is reported when it is read."""
    path = dataset / issue.get("location", "/").lstrip("/")
    unfetched = path.is_symlink() and not path.exists()
    return not unfetched and issue["code"] != "STIMULUS_FILE_MISSING"


def _first_sentence(text: str) -> str:
    return " ".join(text.split()).partition(". ")[0].rstrip(".") + "."
