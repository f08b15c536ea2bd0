"""Group statistics: linear models, permutation tests, edge-wise tests and motion checks."""

ALPHA = 0.05
"""The level of every test."""
