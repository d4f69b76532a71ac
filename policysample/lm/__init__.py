"""A language model's policy head: score tokens from hidden states, take a loss, and decode.

The logits are

    x = hidden . weights + (hidden @ a) @ b + bias
    logits = soft_cap * tanh(x / soft_cap) / temperature

in float32, where `(a, b)` is the adapter. A class whose bias is `-inf` stays masked under a soft
cap. Every floating-point argument is differentiable, and one that is not differentiated costs no
gradient work. Beyond 32 MB, only `logits` and `sample` hold the logits of all tokens.

The functions share these arguments:

- `hidden`: the hidden states that predict the tokens, `[..., D]`.
- `weights`: the output matrix, `[V, D]`, or `[D, V]` with `vocab_axis=1`.
- `tokens`: integer classes, `[...]`.
- `where`: which tokens count, `[...]`. The others give 0 and no gradient, whatever they hold.
- `support`: the classes to normalize over, as `Draw.support` has them: a `ps.logits.Bitmask`, or
  ids `[..., k]` in any order, padded with -1. With ids, only those rows of `weights` are read.
- `bias`: added to the products, `[V]`. `-inf` masks a class.
- `adapter`: low-rank factors `(a, b)`, `[D, r]` and `[r, V]`.
- `soft_cap`: a positive scalar.
- `temperature`: a scalar or `[...]`. 0 is greedy.
- `vocab_axis`: the axis of `weights` that holds the vocabulary.
- `precision`: JAX's precision for the matrix products. The default is the highest.
- `block_size`: how many classes to compute at a time. The default suits the backend.

`kl` and `jsd` compare two models. The options above are those of `p`, and `q` shares each one that
is left at `"same"`:

- `hidden_p`: the first model's hidden states, `[..., D]`.
- `weights_p`: its output matrix.
- `hidden_q`: the second model's hidden states, `[..., E]`.
- `weights_q`: its output matrix.
- `bias_q`: its bias. None is no bias.
- `adapter_q`: its adapter. `adapter` belongs to `p` alone.
- `soft_cap_q`: its soft cap. None is no cap.
- `temperature_q`: its temperature.
- `vocab_axis_q`: the axis of `weights_q` that holds the vocabulary.
- `vocab_size`: how many classes are real, if the matrices are padded, perhaps to unequal sizes.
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
