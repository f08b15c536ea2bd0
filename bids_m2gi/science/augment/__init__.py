"""Synthetic subjects from a template, and the scores that compare them with real ones."""
