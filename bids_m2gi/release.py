"""Which m2gi this is."""

import hashlib
from functools import cache
from importlib import metadata
from pathlib import Path

_PACKAGE = Path(__file__).parent

if _PACKAGE.with_name("run.py").is_file() and _PACKAGE.with_name("version").is_file():  # a checkout
    __version__ = _PACKAGE.with_name("version").read_text().strip()
else:
    __version__ = metadata.version("bids-m2gi")


@cache
def code_digest() -> str:
    """A hash of the package's code and data: what other code computed is not reused."""
    files = sorted(file for file in _PACKAGE.rglob("*.*") if "__pycache__" not in file.parts and file.is_file())
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
