"""The group step that learns atlases, scores them, and makes each subject's networks on them."""
