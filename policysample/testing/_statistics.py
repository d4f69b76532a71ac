"""A test of a mean, and a known density that lies close to a head's draws."""

from statistics import NormalDist

import jax
import numpy as np

from policysample._core.types import PyTree

# A Gaussian lies beyond this many standard deviations with probability 3e-12.
_DEVIATIONS = 7.0
_ROUNDING = 1e-3
# A histogram's edges lie at these quantiles, which crowd toward the tails.
_QUANTILES = [NormalDist().cdf(z) for z in np.linspace(-3, 3, 25)]
# An entry of an action that takes no more values than this is discrete, even as a float.
_FEW_VALUES = 256


def bias(terms: np.ndarray) -> float:
    """The mean that is most surely not zero, or 0, of independent terms `[groups, count, ...]`.

    Each group is tested, and then all of them together, which finds a smaller common error.
    """
    if not np.isfinite(terms).all():
        return np.nan
    terms = np.asarray(terms, np.float64)
    for x in (terms, terms.reshape(1, -1, *terms.shape[2:])):
        mean, count = x.mean(1), x.shape[1]
        # As in Bernstein's inequality, the range allows for terms too rare to show in the variance.
        spread = _DEVIATIONS * x.std(1) / count**0.5 + 20 * np.ptp(x, 1).max() / count
        excess = np.abs(mean) - spread - _ROUNDING
        if (excess > 0).any():
            return float(mean.flat[excess.argmax()])
    return 0.0


def as_table(action: PyTree) -> np.ndarray:
    """Actions with three leading axes, as float64 with all their entries on a fourth."""
    leaves = [x.reshape(*x.shape[:3], -1) for x in jax.tree.leaves(action)]
    return np.concatenate(leaves, -1, dtype=np.float64)


def from_table(table: np.ndarray, like: PyTree) -> PyTree:
    """The inverse of `as_table`, into the shapes and dtypes of `like`."""
    leaves, structure = jax.tree.flatten(like)
    parts = np.split(table, np.cumsum([x[0, 0, 0].size for x in leaves])[:-1], -1)
    pairs = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(
        structure, [part.reshape(x.shape).astype(x.dtype) for part, x in pairs]
    )


class Proposal:
    """A distribution that is fitted to draws `[count, entries]`, and stays within their range.

    Discrete entries take the draws' own joint values. Each continuous entry follows a histogram of
    its own, unless the earlier ones fix it linearly.
    """

    def __init__(self, draws: np.ndarray) -> None:
        self._draws = draws
        few = np.array([len(np.unique(x)) <= _FEW_VALUES for x in draws.T])
        self._discrete = few | (draws == draws.round()).all(0)
        (continuous,) = np.nonzero(~self._discrete)
        self._mean = draws.mean(0)
        centered = draws - self._mean
        left = np.abs(np.linalg.qr(centered[:, continuous], "r").diagonal())
        is_free = left > 1e-4 * np.linalg.norm(centered[:, continuous], axis=0)
        self._free, self._fixed = continuous[is_free], continuous[~is_free]
        self._derivatives = np.linalg.lstsq(centered[:, self._free], centered[:, self._fixed])[0]
        self._histograms = [_Histogram(draws[:, i]) for i in self._free]

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """As many points as there were draws."""
        points = rng.choice(self._draws, len(self._draws))
        for i, histogram in zip(self._free, self._histograms, strict=True):
            points[:, i] = histogram.sample(rng, len(points))
        moves = (points - self._mean)[:, self._free] @ self._derivatives
        points[:, self._fixed] = self._mean[self._fixed] + moves
        return points

    def log_prob(self, points: np.ndarray) -> np.ndarray:
        both = np.vstack([self._draws, points])[:, self._discrete]
        labels = np.unique(both, axis=0, return_inverse=True)[1].ravel()
        fitted, asked = np.split(labels, [len(self._draws)])
        factors = [np.bincount(fitted, minlength=len(labels))[asked] / len(fitted)]
        factors += [
            h.density(points[:, i]) for i, h in zip(self._free, self._histograms, strict=True)
        ]
        with np.errstate(divide="ignore"):
            return np.log(factors).sum(0)


class _Histogram:
    """It leaves out single values that hold mass, such as the bounds of a clipped Gaussian."""

    def __init__(self, x: np.ndarray) -> None:
        values, counts = np.unique(x, return_counts=True)
        self._atoms = values[counts > len(x) / _FEW_VALUES]
        rest = x[~np.isin(x, self._atoms)]
        self._edges = np.unique(np.quantile(rest, _QUANTILES))
        counts = np.histogram(rest, self._edges)[0]
        self._masses = counts / counts.sum()

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        cells = rng.choice(len(self._masses), count, p=self._masses)
        return rng.uniform(self._edges[cells], self._edges[cells + 1])

    def density(self, x: np.ndarray) -> np.ndarray:
        heights = np.pad(self._masses / np.diff(self._edges), 1)
        return np.where(np.isin(x, self._atoms), 0, heights[np.digitize(x, self._edges)])
