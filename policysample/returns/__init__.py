"""Returns, advantages and value targets, computed from trajectories.

Time is the first axis of every array, `[T, ...]`. Results are float32 or wider. A return passes no
gradient unless you ask with `stop_gradient=False`. A termination drops `next_values[t]`, even if it
is NaN. A truncation (such as a time limit) and the last step of the arrays bootstrap from it.
Nothing passes from one episode into another. Each array beside `rewards` is a scalar or has as many
axes, and an axis of size 1 is shared: flags `[T, B, 1]` serve rewards `[T, B, agents]`.
"""

from policysample.returns._groups import group_advantages, normalize
from policysample.returns._rescaling import signed_hyperbolic, signed_parabolic
from policysample.returns._targets import (
    VTrace,
    discounted,
    gae,
    lambda_return,
    n_step,
    retrace,
    vtrace,
)

__all__ = [
    "VTrace",
    "discounted",
    "gae",
    "group_advantages",
    "lambda_return",
    "n_step",
    "normalize",
    "retrace",
    "signed_hyperbolic",
    "signed_parabolic",
    "vtrace",
]
