"""m2gi: connectomes, learnt atlases, brain templates and augmented networks from BIDS data."""
