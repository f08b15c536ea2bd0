"""A small raw BIDS cohort whose warps, poses, motion and signals are known.

Each head is the template with a shell for skull and scalp, so it is far easier to register than a real one.
"""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from bids_m2gi.science.preprocessing.transforms import moved, rigid
from bids_m2gi.science.preprocessing.volume import Volume, box_around
from bids_m2gi.steps.preprocess.brains import template

REPETITION_TIME = 2.0
SOURCES = np.array([[-28.0, -88, 4], [28, -88, 4], [0, -70, 20], [-40, 30, 24], [40, -24, 52]])
"""The centres of the planted signals on the template. The first lies in the left occipital lobe."""
SOURCE_RADIUS = 14.0
BRAIN_CENTRE = np.array([0.0, -22, 10])
WAVELENGTH = 140.0


@dataclass(frozen=True)
class Head:
    """Where a simulated head lies in the scanner, and how it differs from the template."""

    linear: np.ndarray  # (4, 4): template to scanner
    amplitudes: np.ndarray  # (3,) mm: each coordinate is displaced by a wave along the next

    @classmethod
    def random(cls, rng: np.random.Generator, warp: float = 3.0) -> "Head":
        pose = rigid(np.r_[rng.uniform(-30, 30, 3), np.radians(rng.uniform(-12, 12, 3))], BRAIN_CENTRE)
        return cls(pose @ np.diag([*rng.uniform(0.86, 0.96, 3), 1]), warp * rng.choice([-1, 1], 3))

    def to_template(self, points: np.ndarray) -> np.ndarray:
        affine = moved(np.linalg.inv(self.linear), points)
        waves = np.sin(2 * np.pi / WAVELENGTH * np.roll(affine, -1, axis=0))
        return affine + (self.amplitudes * waves.T).T

    def grid(self, voxel: float, half_widths: tuple[float, float, float]) -> Volume:
        """An oblique field of view around the brain."""
        box = box_around(np.outer(half_widths, [-1, 1]), voxel)
        tilt = rigid(np.r_[moved(self.linear, BRAIN_CENTRE), np.radians([8, 0, -3])], np.zeros(3))
        return Volume(box.data, tilt @ box.affine)


@dataclass(frozen=True)
class Truth:
    """What was planted in one subject."""

    head: Head
    poses: np.ndarray  # (t, 4, 4): a point of the head in the T1w, to where it is in each volume
    signals: np.ndarray  # (sources, t)


@cache
def _contrasts() -> tuple[Volume, Volume]:
    """The template as a T1-weighted and a T2*-weighted head."""
    brain = template()
    space = box_around(BRAIN_CENTRE[:, None] + np.outer([100, 120, 105], [-1, 1]), 2.0)
    brain = brain.pulled(space, np.asarray)
    outside = space.holding(~brain.mask.data).depth()
    scalp = np.exp(-(((outside - 13) / 3) ** 2))
    bold = np.tensordot([1.0, 0.75, 1.3], [tissue.data for tissue in brain.tissues], 1)
    return space.holding(800 * (brain.t1w.data + scalp)), space.holding(900 * (bold + 0.15 * scalp))


def _shaded(points: np.ndarray) -> np.ndarray:
    """A coil that is a third more sensitive at one end of the (3, x, y, z) field of view than at the other."""
    return np.exp(0.3 * (points[1] - points[1].mean()) / np.ptp(points[1]))


def simulate_t1w(head: Head, voxel: float, rng: np.random.Generator) -> Volume:
    grid = head.grid(voxel, (90, 110, 100))
    clean = _contrasts()[0].blurred_to(voxel).at(head.to_template(grid.points())) * _shaded(grid.points())
    return grid.holding(np.abs(clean + rng.normal(0, 10, clean.shape)).astype(np.float32))


def simulate_bold(truth: Truth, voxel: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """An (x, y, z, t) series and its affine. The signals are 2% of the mean, and the noise is 0.7%."""
    grid, still = truth.head.grid(voxel, (84, 102, 72)), _contrasts()[1].blurred_to(voxel)
    points, series = grid.points(), np.empty((*grid.data.shape, len(truth.poses)), np.float32)
    for index, pose in enumerate(truth.poses):
        at = truth.head.to_template(moved(np.linalg.inv(pose), points))
        nearness = np.exp(-np.sum((at.T[..., None, :] - SOURCES) ** 2, axis=-1) / (2 * SOURCE_RADIUS**2))
        clean = still.at(at) * (1 + 0.02 * (nearness @ truth.signals[:, index]).T) * _shaded(points)
        series[..., index] = np.abs(clean + rng.normal(0, 6, clean.shape))
    return series, grid.affine


def random_truth(rng: np.random.Generator, n_volumes: int) -> Truth:
    """A head that has moved by millimetres since its T1w, and drifts through the run."""
    head = Head.random(rng)
    steps = rng.normal(0, [0.04] * 3 + [0.0006] * 3, (n_volumes, 6))
    parameters = np.r_[rng.uniform(-4, 4, 3), np.radians(rng.uniform(-3, 3, 3))] + np.cumsum(steps, axis=0)
    poses = np.array([rigid(row, moved(head.linear, BRAIN_CENTRE)) for row in parameters])
    signals = ndimage.gaussian_filter1d(rng.normal(size=(len(SOURCES), n_volumes)), 1.5)
    return Truth(head, poses, signals / signals.std(axis=1, keepdims=True))


def write_raw_cohort(
    folder: Path, n_subjects: int = 4, n_volumes: int = 100, voxel: float = 5.0, seed: int = 0
) -> dict[str, Truth]:
    """Write the dataset. Every second subject is a patient, stored as LAS; every run opens with a bright volume."""
    truths, rows = {}, ["participant_id\tgroup"]
    for number in range(1, n_subjects + 1):
        subject, rng, is_even = f"sub-{number:02d}", np.random.default_rng([seed, number]), number % 2 == 0
        truth = truths[subject] = random_truth(rng, n_volumes)
        t1w = simulate_t1w(truth.head, voxel, rng)
        _save(folder / subject / "anat" / f"{subject}_T1w.nii.gz", t1w.data, t1w.affine, is_even)
        series, affine = simulate_bold(truth, voxel, rng)
        series[..., 0] *= 1.3
        _save(folder / subject / "func" / f"{subject}_task-rest_bold.nii.gz", series, affine, is_even)
        rows.append(f"{subject}\t{'patient' if is_even else 'control'}")
    description = {"Name": "Simulated heads", "BIDSVersion": "1.11.0", "DatasetType": "raw", "Synthetic": True}
    (folder / "dataset_description.json").write_text(json.dumps(description))
    (folder / "task-rest_bold.json").write_text(json.dumps({"TaskName": "rest", "RepetitionTime": REPETITION_TIME}))
    (folder / "participants.tsv").write_text("\n".join(rows) + "\n")
    return truths


def _save(path: Path, data: np.ndarray, affine: np.ndarray, as_las: bool) -> None:
    image = nib.Nifti1Image(np.rint(data).astype(np.int16), affine)
    image = image.slicer[::-1] if as_las else image
    image.set_qform(image.affine, "scanner")
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4] = REPETITION_TIME
    path.parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(path)
