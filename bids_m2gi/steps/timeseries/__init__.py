"""From a preprocessed BOLD run to its denoised series."""
