"""The mean, and the statistics of Agarwal et al. 2021 (arXiv 2108.13264), with 95% intervals over seeds.

A variant's scores are a list with an array of seeds for each environment. The paper's bootstrap is too narrow for a
few seeds, so the intervals are Student's and Wilson's.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

UPPER = 0.975  # the quantile at an interval's upper end


class Estimate(NamedTuple):
    value: Any  # a number, or an array of them
    low: Any = math.nan  # one seed has no interval
    high: Any = math.nan


def student(value: Any, variance: Any, freedom: float) -> Estimate:
    """From the variance of the value itself, and its degrees of freedom."""
    radius = scipy.stats.t.ppf(UPPER, freedom) * np.sqrt(variance)
    return Estimate(value, value - radius, value + radius)


def mean_of(seeds: Sequence | np.ndarray) -> Estimate:
    """Of a number or a curve for each seed."""
    values = np.asarray(seeds, float)
    missing = np.full(values.shape[1:], math.nan)[()]
    if len(values) < 2:
        return Estimate(values[0] if len(values) else missing, missing, missing)
    return student(values.mean(0), values.var(0, ddof=1) / len(values), len(values) - 1)


def iqm(scores: Sequence[np.ndarray]) -> Estimate:
    """The mean of the middle half of all runs.

    The interval is Tukey and McLaughlin's, from the spread of the scores once they are clipped to that middle. The
    environments are fixed, so only the spread within each counts, and the parts are combined as in Welch's test.
    """
    if not all(map(len, scores)):
        return Estimate(math.nan)
    pooled = np.sort(np.concatenate(scores))
    middle = pooled[len(pooled) // 4 : len(pooled) - len(pooled) // 4]
    if min(map(len, scores)) < 2:
        return Estimate(middle.mean())
    clipped = [np.clip(seeds, middle[0], middle[-1]) for seeds in scores]
    squares = np.array([np.var(seeds) * len(seeds) for seeds in clipped])
    kept = np.array([np.sum(before == after) for before, after in zip(scores, clipped, strict=True)])
    kept = np.clip(kept, 2, len(middle))
    variances = squares * kept / (kept - 1) / len(middle) ** 2
    if not variances.any():
        return student(middle.mean(), 0.0, 1)
    shares = variances / variances.sum()
    return student(middle.mean(), variances.sum(), 1 / np.sum(shares**2 / (kept - 1)))


def improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """The chance that a run of ours beats one of theirs on a random environment. A tie counts a half.

    On one environment its variance is at most that of a share of as many trials as the smaller side has seeds,
    whatever the distributions. So the interval is Wilson's for that many, and errs on the wide side.
    """
    pairs = list(zip(ours, theirs, strict=True))
    chance = np.mean([(1 + np.sign(x[:, None] - y).mean()) / 2 for x, y in pairs])
    seeds = np.array([min(len(x), len(y)) for x, y in pairs])
    if seeds.min() < 2:
        return Estimate(chance)
    trials = len(pairs) ** 2 / np.sum(1 / seeds)
    weight = scipy.stats.norm.ppf(UPPER) ** 2 / trials
    centre = (chance + weight / 2) / (1 + weight)
    radius = math.sqrt(weight * chance * (1 - chance) + weight**2 / 4) / (1 + weight)
    return Estimate(chance, round(centre - radius, 12), round(centre + radius, 12))
