"""The statistics of Agarwal et al. 2021 (arXiv 2108.13264), with 95% stratified bootstrap intervals.

A variant's scores are a list with an array of seeds for each environment.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.stats


class Estimate(NamedTuple):
    value: Any  # a number, or an array of them
    low: Any = math.nan  # one seed has no interval
    high: Any = math.nan


def estimate(statistic: Callable, strata: Sequence[np.ndarray]) -> Estimate:
    """Each stratum's seeds, on its last axis, are drawn again on their own."""
    seeds = min(stratum.shape[-1] for stratum in strata)
    missing = np.full(strata[0].shape[:-1], math.nan)[()]
    value = statistic(*strata, axis=-1) if seeds else missing
    if seeds < 2 or not np.size(value):
        return Estimate(value, missing, missing)
    options = {"method": "percentile", "n_resamples": 10_000, "batch": 250, "rng": 0, "axis": -1}
    return Estimate(value, *scipy.stats.bootstrap(strata, statistic, **options).confidence_interval)


def mean_of(seeds: Sequence) -> Estimate:
    """Of a number or a curve for each seed."""
    return estimate(np.mean, [np.transpose(np.asarray(seeds, float))])


def iqm(scores: Sequence[np.ndarray]) -> Estimate:
    """The mean of the middle half of all runs."""
    return estimate(lambda *strata, axis: scipy.stats.trim_mean(np.concatenate(strata, axis), 0.25, axis), scores)


def improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """The chance that a run of ours beats one of theirs on a random environment. A tie counts a half."""

    def chance(*strata: np.ndarray, axis: int) -> np.ndarray:
        pairs = zip(strata[: len(ours)], strata[len(ours) :], strict=True)
        return np.mean([(1 + np.sign(x[..., None] - y[..., None, :]).mean((-2, -1))) / 2 for x, y in pairs], axis=0)

    return estimate(chance, [*ours, *theirs])
