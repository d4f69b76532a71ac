"""Loss terms for PPO, the GRPO family, SAC and quantile critics, and estimators of the KL.

Each loss returns one term for each sample, in float32 or wider, and `aggregate` averages them.
The arrays of one call must have the same shape: `[B, 1]` against `[B]` raises a `ValueError`, and
is never broadcast to `[B, B]`. Only advantages may be one for each sequence, whose tokens lie along
the last axis. In a setting or in `where`, an axis of size 1 is shared.

A sample that `where=` leaves out gives 0 and adds nothing to any gradient, even if it holds NaN.
A term that overflows is infinite, and its gradient is never NaN.
"""

from policysample.losses._aggregate import aggregate
from policysample.losses._importance import importance_weights
from policysample.losses._kl import kl_k1, kl_k2, kl_k3
from policysample.losses._policy import cispo, gspo, ppo_policy
from policysample.losses._quantile import quantile
from policysample.losses._sac import sac_actor, sac_critic, sac_target, sac_temperature
from policysample.losses._value import ppo_value

__all__ = [
    "aggregate",
    "cispo",
    "gspo",
    "importance_weights",
    "kl_k1",
    "kl_k2",
    "kl_k3",
    "ppo_policy",
    "ppo_value",
    "quantile",
    "sac_actor",
    "sac_critic",
    "sac_target",
    "sac_temperature",
]
