"""Nested dataclasses as flat arrays and JSON, so that a generator is stored without a pickle."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np


def flatten(value: Any, arrays: dict[str, np.ndarray], path: str) -> Any:
    """A JSON description of `value`. Its arrays are put in `arrays`, under names that begin with `path`."""
    if isinstance(value, np.ndarray):
        arrays[path] = np.ascontiguousarray(value)
        return {"array": path}
    if is_dataclass(value):
        parts = {field.name: getattr(value, field.name) for field in fields(value)}
        return {"type": type(value).__name__, **flatten(parts, arrays, path)}
    if isinstance(value, dict):
        return {"items": [[key, flatten(part, arrays, f"{path}.{key}")] for key, part in value.items()]}
    if isinstance(value, list):
        return [flatten(part, arrays, f"{path}.{number}") for number, part in enumerate(value)]
    return value


def rebuild(description: Any, arrays: Mapping[str, np.ndarray], types: Mapping[str, type]) -> Any:
    """The inverse of `flatten`. Only the classes in `types` are made."""
    if isinstance(description, list):
        return [rebuild(part, arrays, types) for part in description]
    if not isinstance(description, dict):
        return description
    if "array" in description:
        return np.asarray(arrays[description["array"]])
    parts = {key: rebuild(part, arrays, types) for key, part in description["items"]}
    return types[description["type"]](**parts) if "type" in description else parts
