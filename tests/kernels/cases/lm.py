"""Cases for `select` and `linear_score`."""

import jax
import jax.numpy as jnp
import numpy as np

from policysample._kernels.linear_score.backward import Cotangent
from policysample._kernels.linear_score.fused import Term
from policysample._kernels.linear_score.layer import Groups, Layer, Logits
from tests.kernels.cases import case
from tests.lm.reference import as_bitmask
from tests.support import inf, nan, normals


def rows(classes, dtype=np.float32, spread=2):
    """Rows that are plain, tied, masked at their start, empty, with a NaN, and with two +inf."""
    x = spread * normals(6, classes)
    x[1] = x[1].round()
    x[2, : classes * 2 // 3] = x[3] = -inf
    x[4, -1], x[5, [0, -1]] = nan, inf
    return x.astype(dtype)


def without_masked_classes(results):
    values, classes = results
    return values, jnp.where(values == -inf, -1, classes)


def mass_case(x, scale=None):
    return case(x, np.float32([0.9, 0.3, 0.8, 0.5, 0, 0.7]), scale, tolerance=0)


def count_case(x):
    return case(x, np.int32([1, 9, x.shape[-1], 3, 4, 2]), tolerance=0)


SCALES = np.float32([0.8, 2, 1, 0, 30, 1])

# Two groups of tokens and three of classes. The last chunk and the last block overlap.
GROUPS = Groups(2, 270, 3, 101, 1, True, 40, False)
TOKENS = np.random.default_rng(0).integers(303, size=(2, 270), dtype=np.int32)
FLOATS = {
    "hidden": normals(2, 270, 4),
    "weights": normals(4, 3, 101, seed=1),
    "adapter_hidden": normals(2, 270, 2, seed=2),
    "adapter_weights": normals(2, 3, 101, seed=3),
    "bias": normals(3, 101, seed=4),
    "soft_cap": np.array(3, np.float32),
    "temperature": 1 + normals(2, 270, seed=5) ** 2,
}
LAYER = Layer(
    **FLOATS,
    mask_words=as_bitmask(
        (normals(2, 270, 303) > -1) | (TOKENS[..., None] == np.arange(303))
    ).words,
    greedy_class=np.where(TOKENS % 9, -1, TOKENS),
    classes=303,
    vocab_axis=1,
    precision=None,
    may_be_greedy=False,
)
OTHER = LAYER.replace(hidden=normals(2, 270, 4, seed=6))
TWO = Logits((LAYER, OTHER), None, GROUPS)
COUNTED = Logits((LAYER,), np.array(270, np.int32), GROUPS._replace(has_partial_sums=False))
SMALL = Logits((LAYER,), None, GROUPS._replace(is_small=True))
AMOUNT, OFFSET = normals(2, 2, 270, seed=7) / 30


def formula(tokens, amount, offset, tile):
    return [jnp.where(tile.classes == tokens, amount, 0) + offset * jnp.exp(*tile.logits)]


COTANGENT = Cotangent(
    [3 + 0 * OFFSET], TOKENS < 0, jax.tree_util.Partial(formula, TOKENS, AMOUNT, OFFSET)
)
TERM = Term(
    None, (), jax.make_jaxpr(lambda x, y, z: z * jnp.sin(x) + y * y)(*[np.float32(0)] * 3).jaxpr
)
TILED = {"tolerance": 1e-4, "mapped": False}

CASES = {
    "top_k": [
        case(rows(classes, dtype), k=k, view=without_masked_classes, tolerance=0)
        for classes, dtype, k in [
            (333, np.float32, 3),
            (9, np.float16, 9),
            (9001, jnp.bfloat16, 50),
        ]
    ],
    "order": [
        case(
            np.int32(normals(6, n) > 0),
            np.int32(normals(6, n, seed=1).argsort()),
            rows(n),
            tolerance=0,
        )
        for n in (50, 7)
    ],
    "mass_threshold": [
        mass_case(rows(5), SCALES),
        mass_case(rows(40, np.float16)),
        # The candidates hold the nucleus of every row of the first, and not of the second.
        mass_case(rows(4111, spread=9), SCALES),
        mass_case(rows(4111, jnp.bfloat16, spread=1)),
    ],
    "count_threshold": [
        count_case(rows(70)),
        count_case(rows(10)),
        count_case(rows(70, jnp.bfloat16)),
        count_case(np.random.default_rng(0).integers(72, size=(6, 70), dtype=np.int32)),
    ],
    "linear_score": [
        case(COUNTED, TOKENS, n=1, **TILED),
        case(TWO, TOKENS, n=0, **TILED),
        case(SMALL, TOKENS, n=0, **TILED),
    ],
    "linear_gradient": [
        case(x, COTANGENT, wanted=[FLOATS.keys()], **TILED) for x in (SMALL, COUNTED)
    ],
    "linear_loss": [
        case(x, TOKENS, TOKENS % 5 > 0, [AMOUNT], [], term=TERM, wanted=FLOATS.keys(), **TILED)
        for x in (SMALL, COUNTED)
    ],
}
