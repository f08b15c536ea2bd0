"""A rerun does only what changed, leaves nothing stale, and touches nothing that m2gi did not write."""

import json

import pytest
from builders import QUICK, add_run, add_series, describe, digests, one, table

import bids_m2gi


def times(root):
    return {
        path.name: path.stat().st_mtime_ns for path in root.rglob("*") if path.is_file() and path.name != "m2gi.log"
    }


def rewritten(m2gi, root, out, *arguments):
    before = times(out)
    assert m2gi(root, out, *arguments) == 0
    return {name for name, time in times(out).items() if before.get(name) != time}


def test_only_what_changed_is_redone(m2gi, tmp_path):
    root, out = add_run(add_run(tmp_path / "in"), "02"), tmp_path / "out"
    run, group = ("participant", *QUICK), ("group", "--steps", "average")
    assert m2gi(root, out, *run) == m2gi(root, out, *group) == 0
    assert not rewritten(m2gi, root, out, *run) and not rewritten(m2gi, root, out, *group)
    before = digests(out)
    one(out / "sub-02", "*relmat.tsv").unlink()
    assert not any(name.startswith("sub-01") for name in rewritten(m2gi, root, out, *run))
    assert digests(out) == before
    changed = rewritten(m2gi, root, out, *run, "--density", 0.3)
    assert any(name.endswith("metrics.tsv") for name in changed) and not any(name.endswith(".npy") for name in changed)
    add_run(root, "02", seed=5)
    assert [name[:6] for name in rewritten(m2gi, root, out, *run, "--density", 0.3) if name.endswith(".npy")] == [
        "sub-02"
    ]
    assert any("fishermean" in name for name in rewritten(m2gi, root, out, *group))


def test_other_settings_leave_no_stale_file_and_spare_the_users(m2gi, tmp_path):
    root, out = add_run(tmp_path / "in"), tmp_path / "out"
    other = ("--atlases", "Power264", "--resolution", 10, "--n-nulls", 0)
    for folder, options in ((out, QUICK), (out, other), (tmp_path / "fresh", other)):
        assert m2gi(root, folder, "participant", *options) == m2gi(root, folder, "group", "--steps", "average") == 0
        (folder / "sub-01/func/notes_atlas-Brodmann.tsv").write_text("mine")
        (folder / "README").write_text("mine")
    assert m2gi(root, out, "participant", *other) == 0
    assert digests(out) == digests(tmp_path / "fresh")


def test_the_group_level_refuses_subjects_made_differently(m2gi, tmp_path, capsys):
    root, out = add_run(add_run(tmp_path / "in"), "02"), tmp_path / "out"
    assert m2gi(root, out, "group") == 66
    assert m2gi(root, out, "participant", *QUICK, "--participant-label", "01") == 0
    assert m2gi(root, out, "group", "--steps", "average") == 0
    assert "left out (see group/subjects.tsv): sub-02" in capsys.readouterr().err
    assert table(out, "subjects.tsv")["participant"].tolist() == ["yes", "no"]
    assert m2gi(root, out, "group", "--smoothing", 6) == 64
    assert m2gi(root, out, "participant", *QUICK, "--participant-label", "02", "--fd-thresh", 0.3) == 0
    assert m2gi(root, out, "group") == 65
    assert "differ in --fd-thresh, so they cannot be pooled: 0.5 for sub-01; 0.3 for sub-02" in capsys.readouterr().err


@pytest.mark.parametrize("described", [True, False])
def test_another_tools_folder_is_refused(m2gi, tmp_path, described):
    add_series(tmp_path / "in")
    add_series(tmp_path / "theirs")
    describe(tmp_path / "theirs", GeneratedBy=[{"Name": "xcp_d"}])
    if not described:
        (tmp_path / "theirs/dataset_description.json").unlink()
    before = digests(tmp_path)
    assert m2gi(tmp_path / "in", tmp_path / "theirs", "participant") == 73
    assert m2gi(tmp_path / "in", tmp_path / "in", "participant") == 64
    assert digests(tmp_path) == before


def test_a_later_format_is_refused(m2gi, tmp_path):
    add_series(tmp_path / "in")
    assert m2gi(tmp_path / "in", tmp_path / "out", "participant") == 0
    index = one(tmp_path / "out", "*_index.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format_version": 99}))
    with pytest.raises(bids_m2gi.M2giError, match="Upgrade m2gi"):
        bids_m2gi.load_cohort(tmp_path / "out")


@pytest.mark.parametrize(
    "file", ["preprocessed/dataset_description.json", "augmented/participants.tsv", "logs/CITATION.md"]
)
def test_a_folder_with_a_users_file_of_one_of_m2gis_names_is_refused(m2gi, tmp_path, file):
    add_series(tmp_path / "in")
    (tmp_path / "out" / file).parent.mkdir(parents=True)
    (tmp_path / "out" / file).write_text("mine")
    assert m2gi(tmp_path / "in", tmp_path / "out", "participant") == 73


def test_load_cohort_pools_no_subjects_that_the_group_level_would_refuse(m2gi, tmp_path):
    root, out = add_run(add_run(tmp_path / "in"), "02"), tmp_path / "out"
    for level in ("participant", "group"):
        assert m2gi(root, out, level, *QUICK, "--denoise-strategy", "NONE", "--steps", "average") == 0
    assert m2gi(root, out, "participant", *QUICK, "--participant-label", "02") == 0
    with pytest.raises(bids_m2gi.M2giError, match="differ in --denoise-strategy"):
        bids_m2gi.load_cohort(out)
