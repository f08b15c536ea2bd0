"""Graphs from connectivity matrices, their metrics and their null graphs."""
