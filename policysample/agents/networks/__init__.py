"""Networks for `Config.network` and `Config.critic_network`, and wrappers for your own."""

from policysample.agents.networks._conv import Conv
from policysample.agents.networks._gru import Gru
from policysample.agents.networks._mlp import Activation as Activation
from policysample.agents.networks._mlp import Layer, Mlp, apply, init
from policysample.agents.networks._protocol import Network, RecurrentNetwork
from policysample.agents.networks._wrappers import from_equinox, from_flax

__all__ = [
    "Conv",
    "Gru",
    "Layer",
    "Mlp",
    "Network",
    "RecurrentNetwork",
    "apply",
    "from_equinox",
    "from_flax",
    "init",
]
