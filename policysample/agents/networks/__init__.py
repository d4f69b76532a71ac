"""Networks for `Config.network` and `Config.critic_network`, and wrappers for your own.

Their methods share these arguments:

- `key`: a JAX key or a `Stream`.
- `obs`: a batch of observations: any pytree of arrays `[B, ...]`.
- `outputs`: the number of outputs for each observation.
- `output_scale`: a factor for the last layer's weights.
- `params`: the parameters from `init`.
- `carry`: the memory from `initial_carry`, or from the previous step.
- `ended`: for sequences `[T, B, ...]`, whether each step ended its episode and so its memory.
"""

import sys
import types

from policysample.agents.networks import _built_in, _protocol
from policysample.agents.networks._built_in import Activation as Activation
from policysample.agents.networks._built_in import Conv, Gru, Layer, Mlp, apply, init
from policysample.agents.networks._protocol import (
    Network,
    RecurrentNetwork,
    Stepper,
    from_equinox,
    from_flax,
)

__all__ = [
    "Conv",
    "Gru",
    "Layer",
    "Mlp",
    "Network",
    "RecurrentNetwork",
    "Stepper",
    "apply",
    "from_equinox",
    "from_flax",
    "init",
]

# Parameters that were pickled under 0.3.0 name their classes in these modules.
for _module, _name, _class in [
    ("_mlp", "Layer", Layer),
    ("_conv", "Params", _built_in._ConvParams),
    ("_gru", "Params", _built_in._GruParams),
    ("_wrappers", "_Params", _protocol._Params),
]:
    _module = f"{__name__}.{_module}"
    setattr(sys.modules.setdefault(_module, types.ModuleType(_module)), _name, _class)
