"""A value for each row is never lined up with an axis only because the two are equally long."""

import jax
import numpy as np
import pytest

import policysample as ps
from tests.heads.laplace import Laplace, laplace
from tests.support import raises

KEY, X = ps.random.stream(0), np.ones((3, 3, 2), np.float32)
MIXTURE, GAUSSIAN = ps.Mixture(ps.normal, 2), ps.normal.Params(X, 0.0)
FACTORS = ps.multivariate_normal
# Each takes an array `[..., 2]` beside the batch `[3, 3]`.
CALLS = {
    "log_std": lambda x: ps.normal.sample(KEY, ps.normal.Params(X, x)),
    "mean": lambda x: ps.truncated_normal.mode(ps.truncated_normal.Params(x, X)),
    "high": lambda x: ps.tanh_normal.mode(ps.tanh_normal.Params(X, 0.0, high=x)),
    "low": lambda x: ps.beta.from_output(np.ones((3, 3, 4)), 2, low=-x),
    "beta": lambda x: ps.beta.entropy(ps.beta.Params(X, x)),
    "scale_tril": lambda x: FACTORS.entropy(FACTORS.Params(X, np.stack([x, x], -1))),
    "temperature": lambda x: ps.categorical.relaxed(KEY, X, temperature=x[..., 0]),
    "q": lambda x: ps.categorical.kl(X, x),
    "p": lambda x: ps.categorical.cross_entropy(x, X),
    "logits": lambda x: MIXTURE.mode(MIXTURE.Params(x, (GAUSSIAN, GAUSSIAN))),
    "logits[1]": lambda x: ps.multi_categorical.mode(ps.multi_categorical.Params((X, x))),
    "params.scale": lambda x: laplace.entropy(Laplace(X, x)),
    "atoms": lambda x: ps.two_hot.project(X, x, [0.0, 1.0]),
    "sigma": lambda x: ps.two_hot.encode(X[..., 0], [0.0, 1.0], sigma=x[..., 0]),
    "where": lambda x: ps.two_hot.loss(X, X[..., 0], [0.0, 1.0], where=x[..., 0]),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_argument_has_no_batch_axes_or_all_of_them(name):
    for x in (X[0, 0], X[:, :1], X[:1]):
        jax.eval_shape(lambda x=x: CALLS[name](x))
    with raises(ValueError, f"{name} must have no batch axes, or one for each of (3, 3)"):
        CALLS[name](X[0])
