"""What the categorical and Bernoulli distributions share."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.errors import value_error
from policysample._core.types import Array, DTypeLike


def check_one_given(logits: object, probs: object) -> None:
    """Require exactly one of the two."""
    if (logits is None) == (probs is None):
        raise value_error(
            f"give one of logits and probs, got {'neither' if logits is None else 'both'}"
        )


def sample_dtype(dtype: DTypeLike, *, allow_bool: bool) -> np.dtype:
    """The dtype of samples. Python's `int` and `float` mean JAX's defaults."""
    found = jax.dtypes.canonicalize_dtype(dtype)
    kinds: tuple[Any, ...] = (jnp.integer, jnp.floating, *([jnp.bool_] * allow_bool))
    if not any(jnp.issubdtype(found, kind) for kind in kinds):
        raise value_error(f"dtype must be an integer or floating-point dtype, got {found}")
    return found


def log_or_masked(x: Array, log: Callable[[Array], Array] = jnp.log, pole: float = 0) -> Array:
    """`log(x)`, which at its pole is `-inf` with a zero gradient, as a masked logit is."""
    return jnp.where(x == pole, -jnp.inf, log(jnp.where(x == pole, 1, x)))


def log_underflow(logits: Array) -> float:
    """The log-odds below which a probability is 0, in the dtype that `logits` are computed in."""
    return math.log(jnp.finfo(jnp.promote_types(logits.dtype, jnp.float32)).smallest_normal)
