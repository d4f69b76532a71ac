"""Make the classes that were already drawn less likely."""

import jax
import jax.numpy as jnp

from policysample._core.arguments import (
    as_array,
    as_float,
    as_logits,
    as_real,
    common_shape,
    per_row,
)
from policysample._core.arithmetic import is_positive
from policysample._core.arrays import promote, promote_and_broadcast
from policysample._core.checks import check
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike


@public
def penalize(
    x: ArrayLike,
    counts: ArrayLike,
    *,
    repetition: ArrayLike = 1.0,
    presence: ArrayLike = 0.0,
    frequency: ArrayLike = 0.0,
) -> Array:
    """Apply repetition, presence and frequency penalties to the classes that have appeared.

        scaled = x / repetition if x > 0 else x * repetition
        penalized = scaled - presence - frequency * counts

    A class with a count of 0 is unchanged, and a masked class stays masked. The repetition penalty
    depends on the sign of a logit, so apply it before `temperature`, which may shift a row.

    Args:
        x: the logits, `[..., K]`.
        counts: how often each class has appeared, `[..., K]`, or booleans. It has no batch axes, or
            as many as `x`.
        repetition: a positive factor; a scalar or `[...]`, which may be traced. 1 is no penalty.
        presence: what a class loses for having appeared; a scalar or `[...]`, which may be traced.
        frequency: what it loses for each appearance; a scalar or `[...]`, which may be traced.

    Returns:
        The logits, `[..., K]`, in float32 or wider. A row is NaN if a penalty is not finite, if
        `repetition` is not positive, or if a count is negative.

    Examples:
        >>> print(ps.logits.penalize([4, -1, 4], [1, 3, 0], repetition=2.0, frequency=0.5))
        [ 1.5 -3.5  4. ]
    """
    x, counts = as_logits("x", x), as_array("counts", counts)
    counts = counts if counts.dtype == jnp.bool_ else as_real("counts", counts)
    rows = common_shape(x=x.shape, counts=counts.shape)[:-1]
    given = {"repetition": repetition, "presence": presence, "frequency": frequency}
    penalties = (per_row(name, as_float(name, value), rows) for name, value in given.items())
    return _penalize(x, counts, *penalties)


@jax.jit
def _penalize(x: Array, counts: Array, *penalties: Array) -> Array:
    x, counts, *per_row = promote(x, counts, *penalties)
    x, counts, *_ = promote_and_broadcast(x, counts, *(p[..., None] for p in per_row))
    repetition, presence, frequency = per_row
    finite = jnp.isfinite(repetition) & jnp.isfinite(presence) & jnp.isfinite(frequency)
    positive, countable = is_positive(repetition), (counts >= 0).all(-1)
    check("a penalty is infinite or NaN", lambda: ~finite)
    check("repetition is not positive", lambda: ~positive)
    check("a count is negative or NaN", lambda: ~countable)
    valid = (finite & positive & countable)[..., None]

    # Stand-ins keep a masked class or an invalid row from passing back `0 * inf`.
    seen = valid & (counts > 0) & jnp.isfinite(x)
    logit, counts = jnp.where(seen, x, 0), jnp.where(seen, counts, 0)
    repetition, presence, frequency = (jnp.where(valid, p[..., None], 1) for p in per_row)
    scaled = jnp.where(logit > 0, logit / repetition, logit * repetition)
    return jnp.where(valid, jnp.where(seen, scaled - presence - frequency * counts, x), jnp.nan)
