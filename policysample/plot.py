"""Plots of action distributions and learning curves. This module needs the `plot` extra.

- `ax`: the matplotlib axes to draw on, which are returned. The default is pyplot's current axes.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from policysample._core.errors import public, user_code, value_error
from policysample._core.extras import import_extra
from policysample._core.types import ArrayLike, PyTree
from policysample.heads import Head
from policysample.ops import log_softmax
from policysample.random import stream

import_extra("matplotlib", "plot")
from matplotlib.axes import Axes  # noqa: E402
from matplotlib.ticker import EngFormatter, MaxNLocator  # noqa: E402

__all__ = ["density", "ellipses", "learning_curve", "probabilities"]

_MAX_BARS = 256


@public
def probabilities(
    logits: ArrayLike, samples: ArrayLike | None = None, *, ax: Axes | None = None
) -> Axes:
    """Return axes with the probabilities of one row of `logits`, `[classes]`, as bars.

    With `samples`, which are classes in any shape, the frequency of each class is drawn too.

    Examples:
        >>> ax = ps.plot.probabilities([0.0, 1.0, -jnp.inf], samples=[0, 1, 1])
    """
    if np.ndim(logits) != 1:
        raise value_error(f"logits must be one row, got shape {np.shape(logits)}")
    heights = np.exp(_as_float64(log_softmax(logits)))
    classes, ax = np.arange(len(heights)), _axes(ax)
    if len(heights) <= _MAX_BARS:
        ax.bar(classes, heights, alpha=0.6, label="probability")
    else:
        ax.plot(classes, heights, drawstyle="steps-mid", label="probability")
    if samples is not None:
        drawn = np.asarray(samples).ravel()
        if not (drawn.size and np.isin(drawn, classes).all()):
            raise value_error(f"samples must be classes, 0 to {classes[-1]}")
        frequencies = np.bincount(drawn.astype(int), minlength=len(classes)) / drawn.size
        ax.plot(classes, frequencies, "k.", label="share of samples")
        ax.legend()
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="action", ylabel="probability")
    return ax


@public
def density(
    head: Head, params: PyTree, samples: ArrayLike | None = None, *, ax: Axes | None = None
) -> Axes:
    """Return axes with a continuous `head`'s density: a curve in one dimension, contours in two.

    `params` are those of one distribution over actions `[D]`, where `D` is 1 or 2. `samples`,
    `[..., D]`, are drawn as a histogram or as points.

    Examples:
        >>> ax = ps.plot.density(ps.normal, ps.normal.Params(jnp.zeros(1), jnp.zeros(1)))
    """
    with user_code():
        draws = np.asarray(head.sample(stream(0), params, shape=2000))
    if draws.shape[1:] not in ((1,), (2,)) or draws.dtype.kind in "biu":
        raise value_error(
            "params must be one continuous distribution in 1 or 2 dimensions, "
            f"got actions {draws.dtype}{list(draws.shape[1:])}"
        )
    size, draws = draws.shape[1], _as_float64(draws)
    drawn = None if samples is None else _as_float64(samples).reshape(-1, size)
    # Inside the range of draws, since a bounded density may be infinite at its ends.
    low, high = np.quantile(draws, [0.001, 0.999], axis=0)
    grid = np.linspace(low, high, 400 // size**2)
    points = np.stack(np.meshgrid(*grid.T), axis=-1)
    with user_code():
        heights = np.exp(_as_float64(head.log_prob(params, jax.numpy.asarray(points))))
    ax = _axes(ax)
    if size == 1:
        (line,) = ax.plot(grid[:, 0], heights)
        if drawn is not None:
            ax.hist(drawn[:, 0], bins=50, density=True, alpha=0.3, color=line.get_color())
        ax.set(xlabel="action", ylabel="density")
    else:
        if drawn is not None:
            ax.plot(*drawn.T, ".", markersize=2, alpha=0.3, color="gray", zorder=1)
        ax.contour(grid[:, 0], grid[:, 1], heights)
        ax.set(xlabel="action[0]", ylabel="action[1]")
    return ax


@public
def ellipses(
    mean: ArrayLike, cov: ArrayLike, *, sigmas: Sequence[float] = (1, 2), ax: Axes | None = None
) -> Axes:
    """Return axes with the covariance ellipses of two-dimensional Gaussians.

    `mean` is `[..., 2]`, and `cov` is `[..., 2, 2]` and positive semidefinite. Each Gaussian gets
    an ellipse at each of the `sigmas`, in standard deviations.

    Examples:
        >>> print(ps.plot.ellipses([0, 0], [[9, 0], [0, 1]]).lines[-1].get_xdata().max())
        6.0
    """
    means, covs = _as_float64(mean), _as_float64(cov)
    if means.shape[-1:] != (2,) or covs.shape != (*means.shape, 2):
        raise value_error(
            f"mean must be [..., 2] and cov [..., 2, 2], got shapes {means.shape} and {covs.shape}"
        )
    values, vectors = np.linalg.eigh(covs.reshape(-1, 2, 2))
    if not (values[:, 0] >= -1e-6 * values[:, 1]).all():
        raise value_error("cov must be positive semidefinite")
    angles, ax = np.linspace(0, 2 * np.pi, 101), _axes(ax)
    circle = np.stack([np.cos(angles), np.sin(angles)])
    roots = vectors * np.sqrt(values.clip(0))[:, None]
    for center, root in zip(means.reshape(-1, 2), roots, strict=True):
        color = None
        for sigma in sigmas:
            (line,) = ax.plot(*(center[:, None] + sigma * root @ circle), color=color)
            color = line.get_color()
    ax.set_aspect("equal", adjustable="datalim")
    return ax


@public
def learning_curve(
    steps: ArrayLike, returns: ArrayLike, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Return axes with episode `returns` against environment `steps`, and `label` in the legend.

    `returns` are `[updates]` or `[seeds, updates]`, of which NaN entries are left out. `steps` are
    `[updates]` or in that same shape. Several seeds are drawn as their mean, in a band from the
    lowest to the highest.

    Examples:
        >>> ps.plot.learning_curve([10, 20], [[1, 2], [3, 6]]).lines[-1].get_ydata().tolist()
        [2.0, 4.0]
    """
    xs, ys = np.atleast_2d(_as_float64(steps), _as_float64(returns))
    if ys.ndim != 2 or xs.shape not in (ys.shape, ys[:1].shape):
        raise value_error(
            "returns must be [updates] or [seeds, updates], and steps fit "
            f"them, got shapes {_as_float64(returns).shape} and {_as_float64(steps).shape}"
        )
    known, ax = np.ma.masked_invalid(ys), _axes(ax)
    marker = "." if ys.shape[1] < 30 else None
    (line,) = ax.plot(xs[0], known.mean(0).filled(np.nan), marker=marker, label=label)
    if len(ys) > 1:
        band = (edge.filled(np.nan) for edge in (known.min(0), known.max(0)))
        ax.fill_between(xs[0], *band, alpha=0.25, color=line.get_color(), linewidth=0)
    if label is not None:
        for text in ax.legend().get_texts():
            text.set_parse_math(False)
    ax.set(xlabel="environment steps", ylabel="episode return")
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.grid(True, alpha=0.3)
    return ax


def _as_float64(x: Any) -> np.ndarray:
    return np.asarray(x).astype(np.float64)


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot  # It chooses a backend, which a caller with an Axes does not need.

    return matplotlib.pyplot.gca()
