"""A Cohort as people build and cut it."""

import numpy as np
import pandas as pd
import pytest

import bids_m2gi as m2gi

VIEW = "Own_pearsoncorrelation"
PEOPLE = pd.DataFrame({"participant_id": [f"sub-{i:02}" for i in range(12)], "group": ["HC", "HC", "POAG"] * 4})
MATRICES = np.array([np.corrcoef(series) for series in np.random.default_rng(0).normal(size=(12, 5, 9))])
COHORT = m2gi.Cohort(PEOPLE, {VIEW: MATRICES})


def test_lists_and_pandas_labels_will_do():
    cohort = m2gi.Cohort(PEOPLE, {VIEW: list(MATRICES)}, {VIEW: pd.Index(range(5))})
    assert np.array_equal(cohort.views[VIEW], MATRICES) and cohort.regions[VIEW] == [*"01234"]


def test_the_mask_of_a_sorted_table_means_the_same_people():
    chosen = COHORT.subset(PEOPLE.sort_values("group")["group"] == "POAG")
    assert np.array_equal(chosen.views[VIEW], MATRICES[2::3]) and set(chosen.participants["group"]) == {"POAG"}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: COHORT.subset((PEOPLE["group"] == "HC").astype(int)), "a 0 or a 1"),
        (lambda: COHORT.subset(["sub-01"]), "row numbers below 12"),
        (lambda: COHORT.subset([12]), "row numbers below 12"),
        (lambda: m2gi.Cohort(PEOPLE, MATRICES), "a dict of"),
        (lambda: m2gi.Cohort(PEOPLE, {VIEW: [*MATRICES[1:], np.eye(4)]}), "differ in size"),
        (lambda: m2gi.Cohort(PEOPLE, {VIEW: MATRICES}, {VIEW: [*"abcd"]}), "5 regions, and 4 names"),
        (lambda: m2gi.fit_template("out"), "A str is no Cohort"),
        (lambda: m2gi.fit_template(m2gi.Cohort(PEOPLE, {"Own_pearson": MATRICES})), "negative weights"),
        (lambda: m2gi.fit_template(m2gi.Cohort(PEOPLE, {VIEW: 2 * MATRICES})), "no correlation"),
        (lambda: m2gi.fit_template(COHORT).encode(MATRICES), "is no Cohort"),
    ],
)
def test_a_slip_is_explained(call, words):
    with pytest.raises(m2gi.M2giError, match=words):
        call()


def test_a_template_warns_of_weights_of_another_kind():
    with pytest.warns(UserWarning, match="not Fisher's z"):
        m2gi.fit_template(COHORT).deviation(m2gi.Cohort(PEOPLE, {VIEW: 2 * MATRICES}))
