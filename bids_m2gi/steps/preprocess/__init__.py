"""Preprocessing raw subjects into `preprocessed/`, a derivative in fMRIPrep's layout."""
