"""Softmax statistics of `hidden @ weights`, and their gradient, a tile of logits at a time.

In the order of reading: `layer.py` holds the arguments, `tiling.py` the loops, and `products.py` a
tile's logits. `forward.py` reduces them, and `backward.py` computes them again for the gradient.
`fused.py` does both in one walk. `support.py` serves a short list of classes for each token.
"""

from functools import partial
from typing import Any

from policysample._kernels.dispatch import Implementation, Operation, never
from policysample._kernels.linear_score import backward, forward, fused, reference
from policysample._kernels.linear_score.fused import ChunkSizes
from policysample._kernels.linear_score.tiling import CPU_TILES, GPU_TILES, Sizes, tiled


def _row(name: str, platform: Any, walk: Any, sizes: Sizes | None, **fields: Any) -> Implementation:
    """A row with no sizes takes small logits as one tile. The others take all that are not."""

    def fits(logits: Any, *_: Any, **__: Any) -> bool:
        return logits.groups.is_small == (sizes is None)

    return Implementation(name, platform, tiled(walk, sizes), fits, **fields)


_one_read = partial(forward.running_stats, forward.one_read)
_two_reads = partial(forward.running_stats, forward.two_reads)

# `linear_score(logits, tokens, n=)` gives each token's `Stats`, with its `n` likeliest classes.
linear_score = Operation(
    "linear_score",
    reference.linear_score,
    _row("one_tile", "any", _two_reads, None),
    _row("small_tiles", "cpu", _two_reads, CPU_TILES),
    _row("one_read", "gpu", _one_read, GPU_TILES, portable=False),
    _row("two_reads", "gpu", _two_reads, GPU_TILES),
    core_ndim=1,
)

# `linear_gradient(logits, cotangent, wanted=)` gives the gradients of each layer's wanted fields.
linear_gradient = Operation(
    "linear_gradient",
    reference.linear_gradient,
    _row("one_tile", "any", backward.gradients, None),
    _row("small_tiles", "cpu", backward.gradients, CPU_TILES),
    _row("large_tiles", "gpu", backward.gradients, GPU_TILES),
    core_ndim=1,
)

_loss = partial(fused.scores_and_gradients, _one_read)
_loss_in_two_reads = partial(fused.scores_and_gradients, _two_reads)
_CHUNKS = {n: ChunkSizes(n, n, tile=n << 19) for n in (1024, 2048, 4096)}

# `linear_loss(logits, tokens, is_kept, data, constants, term=, wanted=)` gives the two scores, and
# the gradients of the sum of the traced `term`. A longer chunk holds more logits, and makes fewer
# trips over the weights and their gradient.
linear_loss = Operation(
    "linear_loss",
    reference.linear_loss,
    _row("one_tile", "any", _loss_in_two_reads, None),
    _row("small_chunks", "cpu", _loss_in_two_reads, ChunkSizes(128, 512, tile=2**18)),
    _row("1024_tokens", "gpu", _loss, _CHUNKS[1024], portable=False),
    _row("2048_tokens", "gpu", _loss, _CHUNKS[2048], default=never),
    _row("4096_tokens", "gpu", _loss, _CHUNKS[4096], default=never),
    _row("1024_tokens_two_reads", "gpu", _loss_in_two_reads, _CHUNKS[1024]),
    core_ndim=1,
)
