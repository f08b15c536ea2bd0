"""A Template to and from an output folder."""

from pathlib import Path

from bids_m2gi.dataset.template_file import DESCRIPTION, damaged, read_model, write_model
from bids_m2gi.dataset.writing import Writer
from bids_m2gi.errors import M2giError
from bids_m2gi.science.cbt.state import restore_template, state_of
from bids_m2gi.science.cbt.template import Template


def write_template(out: Writer, template: Template) -> None:
    write_model(out, *state_of(template))


def read_template(root: Path, device: str = "cpu") -> Template:
    arrays, description = read_model(root)
    try:
        return restore_template(arrays, description, device)
    except (M2giError, LookupError, TypeError, ValueError, RuntimeError) as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise damaged(root / DESCRIPTION, f"it does not describe its arrays ({cause})") from error
