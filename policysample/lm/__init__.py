"""A language model's policy head: score tokens from hidden states, take a loss, and decode.

`hidden` is `[..., D]`, and `weights` is `[V, D]`, or `[D, V]` with `vocab_axis=1`. The logits are

    x = hidden . weights + (hidden @ a) @ b + bias
    logits = soft_cap * tanh(x / soft_cap) / temperature

in float32, where `(a, b)` is the adapter. A class whose bias is `-inf` stays masked under a soft
cap. Only `logits` and `sample` hold the logits of all tokens.
"""

from policysample.lm._decode import Draw, sample
from policysample.lm._divergences import jsd, kl
from policysample.lm._fused import fused_loss
from policysample.lm._scores import log_prob, log_prob_and_entropy, logits, top_log_probs

__all__ = [
    "Draw",
    "fused_loss",
    "jsd",
    "kl",
    "log_prob",
    "log_prob_and_entropy",
    "logits",
    "sample",
    "top_log_probs",
]
