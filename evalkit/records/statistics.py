"""Intervals, paired tests and ranks, by resampling the pieces of a text."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evalkit.records.schema import Estimate

ENOUGH_DOCUMENTS = 20  # With fewer, smaller pieces are resampled.
_RESAMPLES = 2000
_MOST_UNITS = 2000
_Z = NormalDist().inv_cdf(0.975)
_T_FOR_FEW = {1: 12.706, 2: 4.303, 3: 3.182}


def _t_quantile(freedom: int) -> float:
    """Student's 97.5% point: a table, then its expansion about the normal's, which is good to 0.01."""
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _T_FOR_FEW.get(freedom) or _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))


class Resampled:
    """Ratios of sums, such as nats over bytes, for several rows that cover the same pieces of text.

    Every row is resampled with the same draws, so differences are paired. Intervals are 95%: the resampled
    standard error times Student's t, which keeps them honest when pieces are few.
    """

    def __init__(self, numerators: ArrayLike, denominators: ArrayLike) -> None:
        top = np.atleast_2d(np.asarray(numerators, np.float64))
        bottom = np.broadcast_to(np.asarray(denominators, np.float64), top.shape)
        filled = (bottom > 0).all(axis=0)
        top, bottom = top[:, filled], bottom[:, filled]
        if top.shape[1] > _MOST_UNITS:  # Neighbours are pooled, which leaves the standard error as it is.
            cuts = np.arange(_MOST_UNITS) * top.shape[1] // _MOST_UNITS
            top, bottom = np.add.reduceat(top, cuts, axis=1), np.add.reduceat(bottom, cuts, axis=1)
        self.units = units = top.shape[1]
        self.values: NDArray[np.float64] = top.sum(axis=1) / np.maximum(bottom.sum(axis=1), 1e-300)
        self._spread: NDArray[np.float64] | None = None
        if units > 1:
            counts = np.random.default_rng(0).multinomial(units, np.full(units, 1 / units), _RESAMPLES).T
            draws = (top @ counts) / (bottom @ counts)
            widen = _t_quantile(units - 1) * math.sqrt(units / (units - 1) / _RESAMPLES)
            self._spread = (draws - draws.mean(axis=1, keepdims=True)) * widen

    def estimate(self, row: int = 0) -> Estimate:
        margin = None if self._spread is None else float(np.linalg.norm(self._spread[row]))
        return Estimate(value=float(self.values[row]), margin=margin)

    def difference(self, row: int, other: int) -> Estimate:
        margin = None if self._spread is None else float(np.linalg.norm(self._spread[row] - self._spread[other]))
        return Estimate(value=float(self.values[row] - self.values[other]), margin=margin)

    def beaten_by(self) -> NDArray[np.bool_]:
        """[row, other]: whether the other row is significantly lower."""
        if self._spread is None:
            return np.zeros((len(self.values),) * 2, bool)
        products = self._spread @ self._spread.T
        margins = np.sqrt(np.maximum(0, np.add.outer(products.diagonal(), products.diagonal()) - 2 * products))
        return np.subtract.outer(self.values, self.values) > margins + 1e-9

    def ranks(self) -> list[int]:
        return (1 + self.beaten_by().sum(axis=1)).tolist()


def wilson_interval(successes: float, trials: int) -> tuple[float, float]:
    """95%, for a share of independent trials. Unlike the usual one, it has a width at 0% and 100% too."""
    middle = (successes + _Z**2 / 2) / (trials + _Z**2)
    margin = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return max(0.0, round(middle - margin, 6)), min(1.0, round(middle + margin, 6))
