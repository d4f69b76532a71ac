"""Debug a loss: find the operation that made a NaN, or the reason that a gradient is zero.

`record` runs the loss forward and backward and keeps every value. Other functions query its tape.
"""

from policysample.tape._blocked import Block
from policysample.tape._faults import Fault
from policysample.tape._graph import Node
from policysample.tape._tape import (
    Tape,
    Terms,
    blocked,
    by_term,
    first_nonfinite,
    partial_map,
    partials,
    record,
)

__all__ = [
    "Block",
    "Fault",
    "Node",
    "Tape",
    "Terms",
    "blocked",
    "by_term",
    "first_nonfinite",
    "partial_map",
    "partials",
    "record",
]
