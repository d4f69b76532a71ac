"""XLA gives large reductions to a library, whose maximum may skip a NaN."""

import jax
import numpy as np
import pytest

import policysample as ps
from tests.support import assert_equal, inf, nan

KEY = ps.random.stream(0)
OF_LOGITS = {
    "entropy": ps.categorical.entropy,
    "log_prob": lambda x: ps.categorical.log_prob(x, np.zeros(len(x), int)),
    "kl": lambda x: ps.categorical.kl(np.zeros(x.shape), x),
    "log_softmax": lambda x: jax.vjp(ps.log_softmax, x)[0][:, 0],
    "relaxed": lambda x: ps.categorical.relaxed(KEY, x)[:, 0],
    "group_advantages": lambda x: ps.returns.group_advantages(x, axis=1)[:, 0],
}


@pytest.mark.parametrize("f", OF_LOGITS.values(), ids=OF_LOGITS)
def test_a_nan_logit_marks_its_row(f):
    x = np.zeros((512, 100), np.float32)
    x[0] = -inf
    x[0, -1] = x[1, 2] = nan
    assert_equal(np.flatnonzero(np.isnan(jax.jit(f)(x))), [0, 1])


@pytest.mark.parametrize("n", [4, 12])
def test_a_nan_entry_marks_its_matrix(n):
    a = np.tile(np.eye(n, dtype=np.float32), (2048, 1, 1))
    a[5, 2, 1] = nan
    values, vectors = ps.linalg.eigh(a)
    assert_equal(np.isnan(values).mean(1), np.arange(len(a)) == 5)
    assert_equal(np.isnan(vectors).mean((1, 2)), np.arange(len(a)) == 5)
