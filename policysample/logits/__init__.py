"""Maps from logits to logits. They compose, so the categorical head needs no options.

A filter sets the classes it drops to `-inf` and leaves the others as they are. Classes with equal
logits stay or go together, so no result depends on the order of the classes. A masked class stays
masked, and a NaN stays NaN and takes no part in the ranking.
"""

from policysample.logits._filters import epsilon_greedy, mask, min_p, top_k, top_p
from policysample.logits._temperature import temperature

__all__ = ["epsilon_greedy", "mask", "min_p", "temperature", "top_k", "top_p"]
