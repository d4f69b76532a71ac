"""The few numbers that logits reduce to, from which every softmax quantity follows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from policysample._core.arrays import is_half, upcast
from policysample._core.types import Array
from policysample._kernels.xla.backend import materialize
from policysample._kernels.xla.casts import downcast
from policysample._kernels.xla.exp import exp_and_clamped
from policysample._kernels.xla.indexing import add_to_classes
from policysample._kernels.xla.row_sums import UNROLLED_CLASSES, sum_pair
from policysample._kernels.xla.rows import as_columns, row_max


class SoftmaxStats(NamedTuple):
    """One entry a row. The log-probabilities are `(logits - max) - log_sum`.

    The two parts of the logsumexp stay apart, because their sum would round away `log_sum` under a
    large common offset. `max` counts as a constant, so `log_sum` carries the whole derivative.
    In an empty or invalid row, `log_sum` and `entropy` are zero.
    """

    max: Array
    log_sum: Array
    entropy: Array

    @property
    def empty(self) -> Array:
        """Rows with no legal class."""
        return self.max == -jnp.inf

    @property
    def invalid(self) -> Array:
        """Rows that hold NaN or +inf."""
        return ~(self.max < jnp.inf)

    def log_probs(self, logits: Array) -> Array:
        """Log-probabilities; -inf or NaN throughout an empty or invalid row."""
        largest, log_sum = as_columns(self.max, self.log_sum)
        return (upcast(logits) - largest) - log_sum

    def probs_and_logs(self, logits: Array) -> tuple[Array, Array]:
        """Probabilities, zero in empty and invalid rows, and logs that are safe to multiply."""
        return exp_and_clamped(self.log_probs(logits))

    def log_softmax(self, logits: Array) -> Array:
        """`log_probs` in the logits' dtype: `-inf` in an empty row, and NaN in an invalid one."""
        largest = jnp.where(self.empty, 0, jnp.where(self.invalid, jnp.nan, self.max))
        return downcast(self._replace(max=largest).log_probs(logits), logits.dtype)


def from_sums(largest: Array, total: Array, moment: Array | None) -> SoftmaxStats:
    """A row's statistics, from its sums of `exp(x)` and `exp(x) * x` at `x = logits - largest`."""
    usable = jnp.isfinite(largest)
    log_sum = jnp.where(usable, jnp.log(total), 0)
    if moment is None:
        return SoftmaxStats(largest, log_sum, jnp.zeros_like(largest))
    return SoftmaxStats(largest, log_sum, jnp.where(usable, log_sum - moment / total, 0))


def in_two_reads(logits: Array, *, with_entropy: bool) -> SoftmaxStats:
    """The maximum, and then the sums. This also reduces a sharded row where it lies."""
    largest = row_max(logits)
    if with_entropy or logits.shape[-1] <= UNROLLED_CLASSES or is_half(logits.dtype):
        total, moment = sum_pair(_weight_and_moment, [logits], largest)
    else:  # One plain sum is one kernel on a GPU, and a faster library kernel on a CPU.
        total = jnp.exp(logits - largest[..., None]).sum(-1)
    return from_sums(largest, total, moment if with_entropy else None)


@jax.jit
def _weight_and_moment(logits: Array, largest: Array) -> tuple[Array, Array]:
    weights, shifted = exp_and_clamped(upcast(logits) - largest)
    return weights, weights * shifted


def gradient_in_one_loop(
    logits: Array, largest: Array, actions: Array, amounts: Array, base: Array, tilt: Array | None
) -> Array:
    """The weights are computed again, so the logits are the only large array that is saved."""
    base, tilt, largest = materialize(jax.tree.map(lambda x: x[..., None], (base, tilt, largest)))
    weights, shifted = exp_and_clamped(upcast(logits) - largest)
    factor = base if tilt is None else base + tilt * shifted
    return downcast(add_to_classes(amounts, actions, weights) - weights * factor, logits.dtype)
