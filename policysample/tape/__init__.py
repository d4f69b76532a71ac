"""Reverse mode over a graph that can be inspected: where a NaN was born, why a gradient is zero."""

from policysample.tape._blocked import Block
from policysample.tape._faults import Fault
from policysample.tape._graph import Node
from policysample.tape._tape import Tape, blocked, first_nonfinite, partial_map, partials, record
from policysample.tape._terms import Terms, by_term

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
