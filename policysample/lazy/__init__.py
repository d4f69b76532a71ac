"""Lazy tensors: row ids, a shared source and a plan. Only `materialize` touches data."""

from policysample.lazy._functions import concatenate, equal, map, of, repeat
from policysample.lazy._materialize import materialize
from policysample.lazy._minibatches import Minibatches, minibatches
from policysample.lazy._prefetch import prefetch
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
