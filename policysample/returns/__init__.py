"""Returns, advantages and value targets, computed from trajectories.

Time is the first axis of every array, `[T, ...]`. Results are float32 or wider. A return passes no
gradient unless you ask with `stop_gradient=False`. A termination drops `next_values[t]`, even if it
is NaN. A truncation (such as a time limit) and the last step of the arrays bootstrap from it.
Nothing passes from one episode into another. Each array beside `rewards` is a scalar or has as many
axes, and an axis of size 1 is shared: flags `[T, B, 1]` serve rewards `[T, B, agents]`.

These arguments mean the same in every function of a trajectory:

- `rewards`: the reward for the action taken at each step, `[T, ...]`.
- `values`: the value of the observation at which that action was taken.
- `next_values`: the value of the observation that the action led to, before any reset.
- `terminated`: whether that observation is terminal.
- `truncated`: whether the episode was cut off there, as by a time limit.
- `gamma`: the discount.
- `lam`: lambda, the decay of the trace.
- `stop_gradient`: False lets gradients flow to every number; a static boolean.
"""

from policysample.returns._scaling import (
    group_advantages,
    normalize,
    signed_hyperbolic,
    signed_parabolic,
)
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
