"""Fast, exact and reproducible policy heads for JAX: sample an action, score it, differentiate."""

import importlib
from types import ModuleType

from policysample import envs, linalg, logits, losses, random, returns, tf_compat
from policysample._autodiff import forward_mode
from policysample._checks import CheckError, checked
from policysample.heads import Head, categorical, multivariate_normal, normal, tanh_normal
from policysample.ops import argmax, gather, log_softmax, max

__version__ = "0.1.0"

__all__ = [
    "CheckError",
    "Head",
    "argmax",
    "categorical",
    "checked",
    "envs",
    "forward_mode",
    "gather",
    "linalg",
    "log_softmax",
    "logits",
    "losses",
    "max",
    "multivariate_normal",
    "normal",
    "random",
    "returns",
    "tanh_normal",
    "tf_compat",
]


def __getattr__(name: str) -> ModuleType:
    # The agents import optax, so they load on first use.
    if name == "agents":
        return importlib.import_module("policysample.agents")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
