"""One BOLD run to its denoised parcel series, voxel series and quality measures. The image is read once."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from bids_m2gi.config import Denoising
from bids_m2gi.dataset.atlases import AtlasSource, load_atlas
from bids_m2gi.dataset.confounds import Confounds, Strategy
from bids_m2gi.dataset.grids import Grid, Volume
from bids_m2gi.dataset.images import open_bold, ras_grid, read_mask, read_voxels
from bids_m2gi.dataset.masks import seed_mask
from bids_m2gi.dataset.naming import stem, voxel_files
from bids_m2gi.dataset.quality import VOLUME_COLUMNS, quality_file, too_short, write_quality
from bids_m2gi.dataset.scans import Scan
from bids_m2gi.errors import DataError, MissingInputError, UsageError
from bids_m2gi.job import Run
from bids_m2gi.science.connectivity import usable_series
from bids_m2gi.science.denoising import FILTER_ORDER, MIN_DEGREES_OF_FREEDOM, Band, denoising_matrix, kept_volumes
from bids_m2gi.science.regridding import Regridding, is_aligned
from bids_m2gi.steps.networks import TimeSeries, write_series


@dataclass(frozen=True)
class _Design:
    """What is done to a run's time axis."""

    kept: np.ndarray
    regressors: dict[str, np.ndarray]
    band: Band
    volumes: pd.DataFrame
    quality: dict[str, Any]


def denoise(
    run: Run,
    scan: Scan,
    settings: Denoising,
    strategy: Strategy,
    atlases: Sequence[AtlasSource],
    min_coverage: float,
    grid: Grid | None,
    seed: Path | None,
) -> None:
    image = open_bold(scan.bold)
    design = _design(scan, image, settings, strategy)
    quality = design.quality | {"left_out": _reason_to_leave_out(design, settings, strategy)}
    details = _details(design, settings, strategy)
    sources = [scan.bold, scan.mask, *filter(None, [scan.confounds])]
    if quality["left_out"]:
        quality["left_out"] = f"{stem(scan.source)} was left out: {quality['left_out']}"
        run.warn(quality["left_out"])
    else:
        native = ras_grid(image)
        mask = read_mask(scan.mask, native)
        with threadpool_limits(1), ThreadPoolExecutor(run.threads) as pool:
            reading = pool.submit(read_voxels, scan.bold, mask, design.kept)
            confounds = np.array(list(design.regressors.values())).reshape(-1, len(design.kept)).T
            matrix = denoising_matrix(design.kept, confounds, design.band, strategy.detrend)
            loaded = [load_atlas(source) for source in atlases]
            data, mask, measured = _centred(reading.result(), mask, scan)
            del reading
            for atlas in loaded:
                averaging, coverage = atlas.averaging(native, mask)
                means = np.stack(list(pool.map(averaging.dot, data)))
                values = np.where((coverage >= min_coverage) & (coverage > 0), matrix @ means, np.nan)
                series = TimeSeries(scan.source, atlas.label, atlas.names, values, sources)
                write_series(run.out, series, {**details, "MinimumCoverage": min_coverage}, coverage)
            if grid is not None:
                sidecar = {"Sources": sources, **details, "SmoothingFWHM": settings.smoothing}
                volume = Volume(mask, native)
                covered = _write_voxels(run, pool, scan, data, volume, matrix, grid, settings.smoothing, sidecar)
                if seed or scan.space.startswith("MNI152"):
                    measured["seed_coverage"] = round(float(covered[seed_mask(seed, grid)].mean()), 4)
        quality |= measured
    write_quality(run.out, scan.source, quality, {"Sources": sources, **details})
    run.out.table(quality_file(scan.source, "volumes"), design.volumes, VOLUME_COLUMNS, {"Sources": sources})
    run.methods(_methods(settings, strategy))


def _repetition_time(scan: Scan, image: Any) -> float:
    """The sidecar's. The header's is trusted only without one, and not at 1 or 0, which tools write for unknown."""
    scale = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6}.get(image.header.get_xyzt_units()[1], 0.0)
    step = round(float(image.header.get_zooms()[3]), 6)
    if scan.repetition_time is None and not (step != 1 and 0.01 <= step * scale <= 30):
        raise DataError(f"{scan.bold} has no RepetitionTime. Add it to the JSON sidecar, in seconds.")
    return float(scan.repetition_time or step * scale)


def _confounds(scan: Scan, n_volumes: int, settings: Denoising, strategy: Strategy) -> Confounds:
    if scan.confounds is not None:
        return Confounds.read(scan.confounds, n_volumes, scan.confounds_sidecar)
    if settings.fd_thresh or strategy.columns or strategy.expanded or strategy.acompcor:
        raise MissingInputError(
            f"{scan.bold} has no desc-confounds table beside it. Copy that from fMRIPrep or, for data that are "
            "already clean, use --denoise-strategy none --fd-thresh 0."
        )
    return Confounds(scan.bold, {})


def _design(scan: Scan, image: Any, settings: Denoising, strategy: Strategy) -> _Design:
    n_volumes, step = image.shape[3], _repetition_time(scan, image)
    confounds = _confounds(scan, n_volumes, settings, strategy)
    displacement = confounds.displacement(required=settings.fd_thresh > 0)
    n_dummy = min(
        confounds.non_steady_volumes if settings.dummy_scans == "auto" else int(settings.dummy_scans), n_volumes
    )
    kept = kept_volumes(n_volumes, n_dummy, displacement, settings.fd_thresh)
    regressors = confounds.regressors(strategy, kept)
    band = Band() if settings.disable_bandpass_filter else Band.from_hertz(settings.lower_bpf, settings.upper_bpf, step)
    if band.low >= 1:
        raise UsageError(f"--lower-bpf is above the {0.5 / step:g} Hz that {scan.bold} holds. Lower it.")
    states = np.where(np.arange(n_volumes) < n_dummy, "dummy", "censored")
    states[kept] = "kept"
    volumes = pd.DataFrame(
        {"framewise_displacement": np.nan if displacement is None else displacement, "state": states}
    )
    quality = {
        "repetition_time": step,
        "volumes": n_volumes,
        "dummy_volumes": n_dummy,
        "censored_volumes": n_volumes - n_dummy - len(kept),
        "kept_volumes": len(kept),
        "kept_seconds": round(len(kept) * step, 3),
        "mean_fd": round(volumes["framewise_displacement"][n_dummy:].mean(), 6),
        "regressors": len(regressors),
        "degrees_of_freedom": round(band.degrees_of_freedom(len(kept), len(regressors), strategy.detrend), 2),
    }
    return _Design(kept, regressors, band, volumes, quality)


def _reason_to_leave_out(design: _Design, settings: Denoising, strategy: Strategy) -> str | None:
    quality = design.quality
    reason = too_short(quality["kept_seconds"], settings.min_time)
    if reason or quality["degrees_of_freedom"] >= MIN_DEGREES_OF_FREEDOM:
        return reason
    lighter = "--upper-bpf 0 (a high-pass filter alone), or " if design.band.high < 1 else ""
    return (
        f"{max(quality['degrees_of_freedom'], 0):.1f} degrees of freedom are left of the {MIN_DEGREES_OF_FREEDOM} "
        f"needed ({quality['kept_volumes']} kept volumes, {design.band.high - design.band.low:.0%} of them in the "
        f"band, {quality['regressors']} regressors of the strategy {strategy.name}). Try {lighter}a lighter "
        "--denoise-strategy, such as a JSON file with the 6 motion columns, white_matter and csf."
    )


def _details(design: _Design, settings: Denoising, strategy: Strategy) -> dict[str, Any]:
    step, band = design.quality["repetition_time"], design.band
    edges = {
        "HighPassHz": settings.lower_bpf if band.low else None,
        "LowPassHz": settings.upper_bpf if band.high < 1 else None,
    }
    return {
        "RepetitionTime": step,
        "DenoiseStrategy": strategy.name,
        "Regressors": list(design.regressors),
        **(
            {"CosineRegressors": sum(name.startswith("cosine") for name in design.regressors)}
            if strategy.cosines
            else {}
        ),
        "Detrended": strategy.detrend,
        "Filter": {"Type": f"Butterworth, order {FILTER_ORDER}, both ways", **edges} if any(edges.values()) else None,
        "FramewiseDisplacementThreshold": settings.fd_thresh,
        "DummyVolumes": design.quality["dummy_volumes"],
        "CensoredVolumes": design.quality["censored_volumes"],
    }


def _centred(data: np.ndarray, mask: np.ndarray, scan: Scan) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """The usable voxels' series less their means, the mask of those voxels, and their quality measures."""
    usable = usable_series(data)
    if not usable.any():
        raise DataError(f"{scan.bold} is flat or not finite throughout its brain mask. Preprocess the run again.")
    if not usable.all():
        data, mask = data.compress(usable, axis=1), mask.copy()
        mask[mask] = usable
    means = data.mean(axis=0)
    data -= means
    tsnr = np.median(means / np.sqrt(np.einsum("tv,tv->v", data, data) / len(data)))
    return data, mask, {"tsnr": round(float(tsnr), 2), "unusable_voxels": int((~usable).sum())}


def _write_voxels(
    run: Run,
    pool: ThreadPoolExecutor,
    scan: Scan,
    data: np.ndarray,
    mask: Volume,
    matrix: np.ndarray,
    grid: Grid,
    fwhm: float,
    sidecar: dict[str, Any],
) -> np.ndarray:
    """Write the smoothed, denoised series on the analysis grid. Returns their mask."""
    mapping, covered = np.linalg.solve(mask.grid.affine, grid.affine), mask.on(grid)
    if not is_aligned(mapping, grid.shape) or not covered.any():
        raise DataError(
            f"{scan.bold} is oblique or lies outside the template, so it is not in the space that its name gives. "
            "Resample it to that template's grid."
        )
    regridding = Regridding(mask.data, covered, mapping, fwhm / mask.grid.zooms)
    moved = np.empty((len(data), covered.sum()), np.float32)
    list(pool.map(lambda volume: np.copyto(moved[volume], regridding(data[volume])), range(len(data))))
    series, operator = np.empty(moved.shape[::-1], np.float32), matrix.T.astype(np.float32)
    tiles = [slice(start, start + 4096) for start in range(0, len(series), 4096)]  # fixed, whatever the threads
    list(pool.map(lambda tile: np.matmul(moved[:, tile].T, operator, out=series[tile]), tiles))
    resolution = round(grid.zooms[0])
    series_file, mask_file = voxel_files(scan.source, resolution)
    facts = {"Type": "Brain", "Resolution": f"{resolution} mm", "Sources": [scan.bold, scan.mask]}
    run.out.image(mask_file, covered, grid, facts)
    layout = "float32; a row for each voxel of Mask in C order, and a column for each kept volume"
    run.out.array(series_file, series, {**sidecar, "Mask": mask_file, "Layout": layout})
    return covered


def _methods(settings: Denoising, strategy: Strategy) -> str:
    dummy = (
        "Non-steady-state volumes" if settings.dummy_scans == "auto" else f"The first {settings.dummy_scans} volumes"
    )
    steps = [f"{dummy} were dropped."] if settings.dummy_scans else []
    if settings.fd_thresh:
        steps += [f"Volumes with a framewise displacement above {settings.fd_thresh:g} mm were censored."]
    done = ["linearly detrended" if strategy.detrend else "centred"]
    if not settings.disable_bandpass_filter and (settings.lower_bpf or settings.upper_bpf):
        edges = [
            f"{side} {edge:g} Hz"
            for side, edge in (("above", settings.lower_bpf), ("below", settings.upper_bpf))
            if edge
        ]
        done += [f"filtered to keep frequencies {' and '.join(edges)} (Butterworth, order {FILTER_ORDER}, zero phase)"]
    bridged = ", after linear interpolation over censored volumes" if settings.fd_thresh else ""
    steps += [f"Series were {' and '.join(done)}{bridged}."]
    terms = (
        [f"{', '.join(strategy.expanded)} with their derivatives and the squares of both"] if strategy.expanded else []
    )
    terms += [", ".join(strategy.columns)] if strategy.columns else []
    terms += [f"up to {2 * strategy.acompcor} anatomical CompCor components"] if strategy.acompcor else []
    terms += ["the cosine basis"] if strategy.cosines else []
    if terms:
        steps += [f"These confounds were treated alike and regressed out on the kept volumes: {'; '.join(terms)}."]
    steps += [
        f"Runs that kept less than {settings.min_time:g} s or {MIN_DEGREES_OF_FREEDOM} degrees of freedom were left out.",
        "Parcel series were the means of unsmoothed voxels.",
    ]
    if settings.smoothing:
        steps += [f"Voxel series were smoothed within the brain mask ({settings.smoothing:g} mm FWHM)."]
    return " ".join(steps)
