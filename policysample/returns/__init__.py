"""Targets from trajectories, in float32 or wider and with no gradient. Arrays are `[T, ...]`.

A termination drops `next_values[t]`, whatever it holds. A time limit, and the last step of the
arrays, bootstrap from it. Nothing passes from one episode into another. `gae` describes the
arguments that the functions share.
"""

from policysample.returns._groups import group_advantages
from policysample.returns._targets import VTrace, discounted, gae, lambda_return, n_step, vtrace

__all__ = ["VTrace", "discounted", "gae", "group_advantages", "lambda_return", "n_step", "vtrace"]
