"""Transformations of logits, which you can chain before calling `ps.categorical`.

A filter (`top_k`, `top_p` or `min_p`) sets the classes that it drops to `-inf`, and leaves the
others unchanged. Classes with equal logits are kept or dropped together, so the result does not
depend on their order. A masked class stays masked, and a NaN logit stays NaN and is left out of the
ranking.
"""

from policysample.logits._filters import Bitmask, epsilon_greedy, mask, min_p, top_k, top_p
from policysample.logits._penalties import penalize
from policysample.logits._temperature import temperature

__all__ = [
    "Bitmask",
    "epsilon_greedy",
    "mask",
    "min_p",
    "penalize",
    "temperature",
    "top_k",
    "top_p",
]
