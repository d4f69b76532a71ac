"""Loss terms for PPO, the GRPO family, SAC and quantile critics, and estimators of the KL.

Each loss returns one term for each sample, in float32 or wider, and `aggregate` averages them.
The arrays of one call must have the same shape: `[B, 1]` against `[B]` raises a `ValueError`, and
is never broadcast to `[B, B]`. Only advantages may be one for each sequence, whose tokens lie along
the last axis. In a setting or in `where`, an axis of size 1 is shared.

A term that overflows is infinite, and its gradient is never NaN.

These arguments mean the same in every function that does not describe them itself:

- `log_prob`: the log-probabilities of the actions or tokens, under the policy being trained.
- `old_log_prob`: their log-probabilities under the policy that drew them.
- `advantages`: one for each sample. If `log_prob` is `[..., T]`, with tokens last, there may be one
  for each sequence: `[..., 1]`, or `[...]` unless `T` is 1.
- `where`: which samples count, in the shape of the terms. The others give 0 and add nothing to any
  gradient, even if they hold NaN.
- `segment_ids`: for packed rows, integers `[..., T]`. The tokens of a row that share an id, which
  may be 0, are a sequence.
"""

from policysample.losses._critics import ppo_value, quantile
from policysample.losses._kl import kl_k1, kl_k2, kl_k3
from policysample.losses._policy import cispo, gspo, ppo_policy
from policysample.losses._sac import sac_actor, sac_critic, sac_target, sac_temperature
from policysample.losses._sequences import aggregate, importance_weights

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
