"""The statistics of Agarwal et al. 2021 (arXiv 2108.13264), with 95% stratified bootstrap intervals.

A variant's scores are a list with an array of seeds for each environment.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats


class Estimate(NamedTuple):
    value: float
    low: float = math.nan  # with one seed there is no interval
    high: float = math.nan


def estimate(statistic: Callable, strata: Sequence[np.ndarray]) -> Estimate:
    """Each stratum's seeds are drawn again on their own."""
    if min(map(len, strata)) < 2:
        return Estimate(float(statistic(*strata, axis=-1)) if all(map(len, strata)) else math.nan)
    options = {"method": "percentile", "n_resamples": 5000, "batch": 100, "rng": 0}
    interval = scipy.stats.bootstrap(strata, statistic, **options).confidence_interval
    return Estimate(float(statistic(*strata, axis=-1)), float(interval.low), float(interval.high))


def iqm(scores: Sequence[np.ndarray]) -> Estimate:
    """The mean of the middle half of all runs."""
    return estimate(lambda *strata, axis: scipy.stats.trim_mean(np.concatenate(strata, axis), 0.25, axis), scores)


def improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """The chance that a run of ours beats one of theirs on a random environment. A tie counts a half."""

    def chance(*strata: np.ndarray, axis: int) -> np.ndarray:
        pairs = zip(strata[: len(ours)], strata[len(ours) :], strict=True)
        return np.mean([(1 + np.sign(x[..., None] - y[..., None, :]).mean((-2, -1))) / 2 for x, y in pairs], axis=0)

    return estimate(chance, [*ours, *theirs])
