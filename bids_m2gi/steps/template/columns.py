"""What each column of the template's tables holds."""

_FOLDS = {
    "value": "The mean over the cross-validation folds.",
    "sd": "The standard deviation over the folds.",
    "n_folds": "The folds that gave a value.",
}
_TESTS = {
    "view": "The view, or cbt for the nodes of the subjects' CBTs.",
    "contrast": "The group, minus the reference group.",
    "p": "The permutation p-value of the score, uncorrected.",
    "rank": "1 for the highest score in this view and contrast.",
}

NODES = {
    "node": "The CBT's node.",
    "layer": "The CBT's layer. A node is made of other regions in each layer.",
    "view": "The view.",
    "region": "A region of the view. Those that hold the first 90% of the node's squared weight are listed.",
    "weight": "The region's entry in the pooling U.",
    "share": "Its squared weight, as a share of the node's in this view.",
}
TRAINING = {
    "phase": "autoencoders (the paper's model, first) or joint.",
    "epoch": "The epoch within the phase; 0 is before the first.",
    "subjects": "training, or validation for the training subjects set aside to decide when to stop.",
    "reconstruction": "The mean Frobenius distance of the scaled views from their decodings, summed over views.",
    "topology": "The mean L1 distance between their normalised node strengths, summed over views.",
    "centeredness": "The mean distance of a subject's CBT from the sampled subjects' embeddings, summed over views.",
    "total": "reconstruction + 2 topology + 0.5 centeredness.",
    "kept": "1 for the epoch whose weights were kept.",
}
SCORES = {
    "cohort": "Whose template is scored, on that cohort's held-out subjects.",
    "view": "The view; n/a for the whole model.",
    "method": "The template's model, or a baseline: mean, geometric_median or pca.",
    "metric": (
        "collapsed, passed: verdicts, 1 or 0. r2: 1 minus the squared error of subjects' own reconstructions over that "
        "of the training mean. variance_kept: their variance between subjects over the real one. values_kept: numbers "
        "a subject. distance: mean Frobenius distance from the template to the subjects. distance_ratio: that over the "
        "geometric median's. strength_error, reconstruction_strength_error: L1 error of the normalised node strengths "
        "of the template, and of the reconstructions. centeredness, topological_soundness: the paper's measures, in "
        "the model's own space and so not comparable between models."
    ),
    **_FOLDS,
    "note": "The reason for a verdict or for a missing value.",
}
REGIONS = {
    **_TESTS,
    "region": "The region.",
    "difference": "The mean, over the region's edges, of the difference between the groups' templates.",
    "rms_difference": "The root mean square of that difference.",
    "score": "The root mean square of the z-scores of the region's edges, in the subjects' own networks.",
    "p_corrected": "The family-wise p-value over all regions of all views and contrasts.",
    "stability": "The share of the folds' training sets in which the region is in the view's top 10%.",
}
EDGES = {
    **_TESTS,
    "source": "One end of the edge.",
    "target": "The other end.",
    "difference": "The difference between the groups' templates.",
    "t": "The group's t in the subjects' own networks, adjusted for the covariates.",
    "score": "The size of t as a z-score.",
    "p_corrected": "The family-wise p-value over all edges of all views and contrasts, listed or not.",
    "stability": "The share of the folds' training sets in which the edge is in the view's top 1%.",
}
ABLATIONS = {
    "variant": "K, H or R for the sampling, and +T with the topology loss.",
    "sampling": "How subjects are drawn for the centeredness loss.",
    "topology_loss": "1 with the topology loss, 0 without.",
    "metric": (
        "A mean over the views. The paper's four, of which lower is better: centeredness, topological_soundness, and "
        "the kl_divergence and euclidean_distance of networks generated in the paper's way. And r2."
    ),
    **_FOLDS,
    "difference": "The mean difference from K+T.",
    "p": "The paired t-test of that difference over the folds; n/a where there is none in any fold.",
}


def deviation(regions: dict[str, list[str]]) -> dict[str, str]:
    """The columns of `deviation.tsv`, for these views."""
    columns = {
        "participant_id": "The subject.",
        "group": "The subject's group.",
        "deviation": "Over all views: the z-score of the distance from the reference group's template. High is far.",
    }
    for view, names in regions.items():
        columns[view] = f"That z-score in the view {view}."
        columns |= {f"{view}:{name}": f"That z-score over the edges of {name}." for name in names}
    return columns
