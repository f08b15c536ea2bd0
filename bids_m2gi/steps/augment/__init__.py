"""The synthetic subjects, and their scores."""
