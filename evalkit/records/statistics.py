"""Intervals, paired tests and ranks, by leaving out one piece of a text at a time (the jackknife)."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from scipy.special import stdtr, stdtrit

from evalkit.records.schema import Estimate
from evalkit.units import counted

# With at least this many documents, whole documents are left out instead of passages. Passages of one document
# resemble each other, so an interval over passages is too narrow to say anything of other documents.
ENOUGH_DOCUMENTS = 3
_ERROR_RATE = 0.05
_Z = NormalDist().inv_cdf(1 - _ERROR_RATE / 2)


def t_quantile(dof: float) -> float:
    return float(stdtrit(dof, 1 - _ERROR_RATE / 2))


class Resampled:
    """Ratios of sums, such as nats over bytes, for several rows that cover the same pieces of text.

    The same piece is left out of every row at once, so differences are paired. Intervals are 95%: the jackknife's
    standard error times Student's t.
    """

    def __init__(self, numerators: ArrayLike, denominators: ArrayLike) -> None:
        sums = np.atleast_2d(np.asarray(numerators, np.float64))
        sizes = np.broadcast_to(np.asarray(denominators, np.float64), sums.shape)
        filled = (sizes > 0).all(axis=0)
        sums, sizes = sums[:, filled], sizes[:, filled]
        self.units = units = sums.shape[1]
        self.values: NDArray[np.float64] = sums.sum(axis=1) / np.maximum(sizes.sum(axis=1), 1e-300)
        self._deviations: NDArray[np.float64] | None = None  # [rows, pieces]. A row's norm is its standard error.
        if units > 1:
            rest = np.maximum(sizes.sum(axis=1, keepdims=True) - sizes, 1e-9)
            without_each = (sums.sum(axis=1, keepdims=True) - sums) / rest
            self._deviations = (without_each - without_each.mean(axis=1, keepdims=True)) * math.sqrt(1 - 1 / units)
            self._dof = _degrees_of_freedom(sizes.mean(axis=0))

    def estimate(self, row: int = 0) -> Estimate:
        return Estimate(value=float(self.values[row]), margin=self._margin(row, None))

    def difference(self, row: int, other: int) -> Estimate:
        return Estimate(value=float(self.values[row] - self.values[other]), margin=self._margin(row, other))

    def times_for(self, row: int, other: int, wanted_margin: float) -> int:
        """About how many times as many pieces would bring the difference's margin down to `wanted_margin`."""
        margin = self._margin(row, other)
        assert margin is not None
        error, times = margin / t_quantile(self._dof), 2
        while times < 1024 and t_quantile(self._dof * times) * error / math.sqrt(times) > wanted_margin:
            times *= 2
        return times

    def _margin(self, row: int, other: int | None) -> float | None:
        if self._deviations is None:
            return None
        deviations = self._deviations[row] if other is None else self._deviations[row] - self._deviations[other]
        return t_quantile(self._dof) * float(np.linalg.norm(deviations))

    def beaten_by(self) -> NDArray[np.bool_]:
        """[row, other]: whether the other row is significantly lower.

        Ten rows make 45 pairs, and at 5% each some would differ by chance. Holm's rule keeps the chance of any
        false difference in the whole table at 5%.
        """
        beaten = np.zeros((len(self.values),) * 2, bool)
        if self._deviations is None:
            return beaten
        first, second = np.triu_indices(len(self.values), 1)
        products = self._deviations @ self._deviations.T
        variances = products[first, first] + products[second, second] - 2 * products[first, second]
        gaps = self.values[first] - self.values[second]
        p_values = 2 * stdtr(self._dof, -np.abs(gaps) / np.sqrt(np.maximum(variances, 1e-18)))
        order = np.argsort(p_values)
        passed = np.logical_and.accumulate(p_values[order] <= _ERROR_RATE / np.arange(len(order), 0, -1))
        pairs = order[passed]
        beaten[first[pairs], second[pairs]] = gaps[pairs] > 0
        beaten[second[pairs], first[pairs]] = gaps[pairs] < 0
        return beaten

    def ranks(self) -> list[int]:
        return (1 + self.beaten_by().sum(axis=1)).tolist()


def _degrees_of_freedom(sizes: NDArray[np.float64]) -> float:
    """One less than the number of pieces if they are of equal size, and fewer where a few large ones dominate.

    The first bound is Kish's effective number of pieces. The second is Satterthwaite's, for a variance to which each
    piece adds in proportion to the square of its size. `benchmarks/intervals.py` checks them on real losses.
    """
    shares = sizes / sizes.sum()
    squares = float(np.sum(shares**2))
    return max(1.0, min(1 / squares - 1, squares**2 / float(np.sum(shares**4))))


def interval_scope(units: int, documents: int, piece: str = "passage") -> str:
    """What the intervals were resampled over, such as "60 documents". It follows the word "over" in a message."""
    if documents >= ENOUGH_DOCUMENTS:
        return counted(units, "document")
    these = "this one document" if documents == 1 else f"these {documents} documents"
    return f"{counted(units, piece)} of {these}, and not over other texts"


def wilson_interval(successes: float, trials: int) -> tuple[float, float]:
    """The 95% interval of a share of independent trials. Unlike the normal one, it has a width at 0% and 100% too."""
    middle = (successes + _Z**2 / 2) / (trials + _Z**2)
    margin = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return max(0.0, round(middle - margin, 6)), min(1.0, round(middle + margin, 6))
