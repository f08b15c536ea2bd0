#!/usr/bin/env python3
"""The BIDS App's entry point: the same program as `m2gi`."""

from bids_m2gi.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
