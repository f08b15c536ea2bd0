"""Figures from arrays and tables, and the pages that hold them. Nothing here reads or writes the outputs."""
