"""The Boutiques descriptor that `--bids-exec-spec` prints, generated from the settings."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import Field
from typing import Any

from bids_m2gi import errors
from bids_m2gi.config import Number, flag, sections
from bids_m2gi.release import __version__

_RESERVED = {  # the identifiers that the BIDS execution specification reserves
    "bids_dir": "InputDataset",
    "output_dir": "OutputLocation",
    "analysis_level": "AnalysisLevel",
    "participant_label": "SubjectLabel",
    "session_label": "SessionLabel",
    "random_seed": "RandomSeed",
}


def _input(name: str, description: str, **more: Any) -> dict[str, Any]:
    identity = {"id": _RESERVED.get(name, name), "name": name.replace("_", " "), "value-key": f"[{name.upper()}]"}
    return {**identity, "description": description, "type": "String", **more}


def _option(setting: Field) -> dict[str, Any]:
    how, read = setting.metadata, setting.metadata["read"]
    entry = _input(setting.name, how["help"], optional=True) | {"command-line-flag": flag(setting.name)}
    if setting.default is False:
        entry["type"] = "Flag"
    elif isinstance(read, Number):
        entry |= {"type": "Number", "integer": read.kind is int, "minimum": read.low}
        entry |= {"maximum": read.high} if read.high < math.inf else {}
    elif how.get("is_path") and setting.name != "work_dir":
        entry["type"] = "File"
    if "choices" in how:
        entry["value-choices"] = list(how["choices"])
    return entry | ({"list": True} if how.get("many") else {})


def boutiques(description: str, positionals: Mapping[str, str], levels: Sequence[str]) -> str:
    inputs = [_input(name, text, optional=False) for name, text in positionals.items()]
    inputs[0]["type"] = "File"
    inputs[2]["value-choices"] = list(levels)
    inputs += [_option(setting) for _, _, settings in sections() for setting in settings]
    failures: list[type[errors.M2giError]] = [errors.M2giError, *errors.M2giError.__subclasses__()]
    descriptor = {
        "name": "m2gi",
        "description": description,
        "tool-version": __version__,
        "schema-version": "0.5",
        "command-line": " ".join(["m2gi", *(entry["value-key"] for entry in inputs)]),
        "inputs": inputs,
        "output-files": [{"id": "derivative", "name": "The BIDS derivative", "path-template": "[OUTPUT_DIR]"}],
        "error-codes": [{"code": kind.status, "description": kind.__doc__} for kind in failures if kind.status],
        "tags": {"application-type": "bids", "domain": "neuroimaging"},
        "custom": {"BIDSAppSpecVersion": "0.1.0", "OutputDataSpecification": ["BIDS derivatives"]},
    }
    return json.dumps(descriptor, indent=2)
