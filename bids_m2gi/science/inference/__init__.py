"""Group statistics: linear models, permutation tests, edge-wise tests and motion checks."""
