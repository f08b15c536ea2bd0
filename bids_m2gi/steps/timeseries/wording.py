"""How a run was denoised, for its sidecars and the methods text."""

from typing import Any

from bids_m2gi.config import Denoising
from bids_m2gi.dataset.confounds import Strategy
from bids_m2gi.science.denoising import FILTER_ORDER, MIN_DEGREES_OF_FREEDOM
from bids_m2gi.steps.timeseries.design import Design


def sidecar_details(design: Design, settings: Denoising, strategy: Strategy) -> dict[str, Any]:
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


def methods(settings: Denoising, strategy: Strategy) -> str:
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
        f"Runs with under {settings.min_time:g} s or {MIN_DEGREES_OF_FREEDOM} degrees of freedom left were excluded.",
        "Parcel series were the means of unsmoothed voxels.",
    ]
    if settings.smoothing:
        steps += [f"Voxel series were smoothed within the brain mask ({settings.smoothing:g} mm FWHM)."]
    return " ".join(steps)
