"""Checks of your own head or environment. They need no reference and no test runner."""

from collections.abc import Collection
from typing import Any

from policysample._core.arguments import as_count
from policysample._core.errors import named, type_error, value_error
from policysample.heads import Head, traits_of
from policysample.testing._environments import RandomPlay, check_env
from policysample.testing._properties import PROPERTIES
from policysample.testing._trial import MOST_OUTPUTS, Trial

__all__ = ["RandomPlay", "check_env", "check_head"]


def check_head(
    head: Head, size: Any, *, seed: int = 0, skip: str | Collection[str] = (), **bounds: Any
) -> None:
    """Check that a head's functions agree with each other, and behave as agents expect.

    The parameters come from `from_output`, at random outputs. These properties are checked, in
    this order. Those that the head's `Traits` rule out are skipped.

    | property | what must hold |
    |---|---|
    | `shapes` | results have the shapes of `Head`, also for no batch axes and an empty batch |
    | `bounds` | draws and modes lie within the `low` and `high` that you pass |
    | `offset` | part of a batch, with its `offset`, draws what the whole batch does |
    | `independence` | draws of different rows, samples and keys are uncorrelated |
    | `support` | draws have a finite `log_prob`, and the mode is possible |
    | `normalization` | `exp(log_prob)` sums or integrates to 1 |
    | `score` | the gradient of `log_prob` has mean zero over the head's own draws |
    | `sample_and_log_prob` | it agrees with `sample` and with `log_prob` |
    | `entropy` | it is the mean of `-log_prob` |
    | `kl` | it is the mean of `log p - log q`, never negative, and 0 from `p` to itself |
    | `reparameterization` | the gradient through a continuous draw is unbiased |
    | `raw_actions` | they stand for the same draws, with the same log-probabilities |
    | `mask` | a declared mask rules out just the illegal integer actions, with finite gradients |
    | `transforms` | `vmap`, `scan`, `checkpoint` and a `Stream` for a key change no result |
    | `nan` | a NaN output makes its own row's results NaN, and changes no other row |
    | `16_bit` | 16-bit parameters are computed in float32 |
    | `large_outputs` | outputs as large as 10000 give finite results and gradients |

    A mean may be off by seven standard errors, so a right head does not fail by chance. At small
    sizes, an error of about 0.05 nats is found. `normalization` takes a density to be over the
    action's entries, less those that earlier ones fix linearly, as on a simplex; skip it for a
    density on a sphere. Skip `score` and `reparameterization` if the outputs move the support.

    Args:
        head: a head from `ps.heads.define`, or any object with the functions of `Head`.
        size: the size of the action space, for which the head takes at most 1024 outputs.
        seed: the seed of the outputs and the draws.
        skip: the names of properties to leave out.
        **bounds: keywords for `from_output`, such as `low=` and `high=`.

    Raises:
        AssertionError: naming the first property that fails, and how.

    Examples:
        >>> from policysample.testing import check_head
        >>> check_head(ps.bernoulli, 2)
    """
    with named("testing.check_head"):
        traits = traits_of(head)
        skipped = {skip} if isinstance(skip, str) else set(skip)
        if unknown := skipped - PROPERTIES.keys():
            raise value_error(f"skip must name some of {', '.join(PROPERTIES)}, got {unknown}")
        if bounds.keys() & {"low", "high"} and not traits.takes_bounds:
            raise type_error("low and high must be left out, since this head takes no bounds")
        seed = as_count("seed", seed)
        width = as_count("output_size(size)", head.output_size(size), least=1)
        if width > MOST_OUTPUTS:
            raise value_error(f"size must need at most {MOST_OUTPUTS} outputs, but needs {width}")
    trial = Trial(head, size, bounds, seed)
    for name, check in PROPERTIES.items():
        try:
            if name not in skipped:
                check(trial)
        except Exception as error:
            reason = str(error) if isinstance(error, AssertionError) else f"it raised {error!r}"
            raise AssertionError(f"check_head: the head fails `{name}`: {reason}") from error
