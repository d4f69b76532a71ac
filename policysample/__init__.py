"""Fast, exact and reproducible policy heads for JAX: sample an action, score it, differentiate."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from policysample import (
    envs,
    heads,
    lazy,
    linalg,
    lm,
    logits,
    losses,
    random,
    replay,
    returns,
    tf_compat,
    two_hot,
)
from policysample._core.autodiff import forward_mode
from policysample._core.checks import CheckError, checked
from policysample._core.sharding import mappable
from policysample._gradients import mean_grad
from policysample._kernels.dispatch import implementation
from policysample.heads import (
    Composite,
    Head,
    Mixture,
    bernoulli,
    beta,
    categorical,
    dirichlet,
    multi_categorical,
    multivariate_normal,
    normal,
    tanh_normal,
    truncated_normal,
)
from policysample.ops import argmax, gather, log_softmax, max

if TYPE_CHECKING:
    from policysample import distrax_compat, tape, testing

__version__ = "0.4.0"

__all__ = [
    "CheckError",
    "Composite",
    "Head",
    "Mixture",
    "argmax",
    "bernoulli",
    "beta",
    "categorical",
    "checked",
    "dirichlet",
    "distrax_compat",
    "envs",
    "forward_mode",
    "gather",
    "heads",
    "implementation",
    "lazy",
    "linalg",
    "lm",
    "log_softmax",
    "logits",
    "losses",
    "mappable",
    "max",
    "mean_grad",
    "multi_categorical",
    "multivariate_normal",
    "normal",
    "random",
    "replay",
    "returns",
    "tanh_normal",
    "tape",
    "testing",
    "tf_compat",
    "truncated_normal",
    "two_hot",
]


def __getattr__(name: str) -> ModuleType:
    # These load on first use, since optax, matplotlib, jax.extend and chex are slow to import.
    if name in ("agents", "distrax_compat", "plot", "tape", "testing"):
        return importlib.import_module(f"policysample.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
