"""bfloat16 logits `[batch, time, 131072]`, with no float32 copy kept for the backward pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import policysample as ps
from tests.support import as_float64, assert_close, normals

SHAPE = (2, 3, 131072)
KEY, TOKENS = ps.random.stream(0), np.arange(6).reshape(2, 3)


def scored(transform):
    return lambda x: ps.categorical.log_prob_and_entropy(transform(x), TOKENS)


USES = {
    "log_softmax": lambda x: ps.gather(ps.log_softmax(x), TOKENS),
    "log_prob": lambda x: ps.categorical.log_prob(x, TOKENS),
    "sample_and_log_prob": lambda x: ps.categorical.sample_and_log_prob(KEY, x)[1],
    "entropy": ps.categorical.entropy,
    "kl": lambda x: ps.categorical.kl(x, -x),
    "cross_entropy": lambda x: ps.categorical.cross_entropy(x, -x),
    "straight_through": lambda x: ps.categorical.straight_through(KEY, x),
    "relaxed": lambda x: ps.categorical.relaxed(KEY, x),
    "mask": scored(lambda x: ps.logits.mask(x, x > 0)),
    "top_k": scored(lambda x: ps.logits.top_k(x, 50)),
    "top_p": scored(lambda x: ps.logits.top_p(x, 0.9)),
    "min_p": scored(lambda x: ps.logits.min_p(x, 0.1)),
    "temperature": jax.checkpoint(scored(lambda x: ps.logits.temperature(x, 0.7))),
}


def widest_residual(f):
    pull_back = jax.eval_shape(
        lambda x: jax.vjp(f, x)[1], jax.ShapeDtypeStruct(SHAPE, jnp.bfloat16)
    )
    kept = [x for x in jax.tree.leaves(pull_back) if x.size >= np.prod(SHAPE)]
    return max(x.dtype.itemsize for x in kept)


@pytest.mark.parametrize("f", USES.values(), ids=USES)
def test_the_backward_pass_keeps_no_wide_copy(f):
    assert widest_residual(f) == 2


def test_a_wide_copy_would_be_found():
    assert widest_residual(lambda x: jax.nn.log_softmax(x.astype(jnp.float32))) == 4


def test_a_policy_gradient_with_a_kl_penalty():
    def loss(x, reference):
        total = ps.categorical.log_prob(x, TOKENS) + ps.categorical.kl(x, reference)
        return total.sum(), total

    x, reference = normals(2, *SHAPE).astype(jnp.bfloat16)
    slopes, total = jax.jit(jax.grad(loss, has_aux=True))(x, reference)
    logs, other_logs = (special.log_softmax(as_float64(y), -1) for y in (x, reference))
    probs, chosen = np.exp(logs), np.arange(SHAPE[-1]) == TOKENS[..., None]
    kl = (probs * (logs - other_logs)).sum(-1)
    assert_close(total, logs[chosen].reshape(TOKENS.shape) + kl)
    assert slopes.dtype == jnp.bfloat16
    expected = chosen + probs * (logs - other_logs - kl[..., None] - 1)
    assert (np.abs(as_float64(slopes) - expected) <= 2**-5 * (probs + np.abs(expected))).all()
