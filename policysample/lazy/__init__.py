"""Lazy tensors, which select, shuffle and transform the rows of a data set without copying them.

A lazy tensor holds row ids, a source that it shares with others, and a plan: the functions to apply
to each row. No data is read until `materialize` is called.
"""

from policysample.lazy._functions import concatenate, equal, map, of, repeat
from policysample.lazy._materialize import materialize, prefetch
from policysample.lazy._minibatches import Minibatches, minibatches
from policysample.lazy._tensor import Tensor

__all__ = [
    "Minibatches",
    "Tensor",
    "concatenate",
    "equal",
    "map",
    "materialize",
    "minibatches",
    "of",
    "prefetch",
    "repeat",
]
