"""Single entries of a graph's arrays."""

import dataclasses
from typing import Any

import numpy as np

from policysample.tape._graph import Value
from policysample.tape._loops import OpenStep


@dataclasses.dataclass(frozen=True)
class Entry:
    """One place in a value's data or sensitivity, and the step of a loop that holds the value."""

    value: Value
    index: tuple[int, ...]
    inside: OpenStep | None = None


def first_nonfinite_index(array: Any) -> tuple[int, ...] | None:
    """The first entry that is NaN, or else infinite. A missing sensitivity has none."""
    x = np.asarray(0 if array is None else array)
    for found in (np.isnan(x), np.isinf(x)):
        if found.any():
            return unravel(found.argmax(), x.shape)
    return None


def number_at(array: Any, index: tuple[int, ...]) -> float:
    """One entry; of a complex one, its size. A missing sensitivity is 0."""
    x = 0 if array is None else np.asarray(array)[index]
    return float(abs(x) if np.iscomplexobj(x) else x)


def unravel(place: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The index of a place in the flattened array."""
    return tuple(map(int, np.unravel_index(place, shape)))
