import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import policysample as ps
from tests.support import assert_close, normals, quick_jit, raises


def test_forward_mode_gives_the_jacobian():
    x = normals(4)
    jacobian = jax.jit(jax.jacfwd(ps.forward_mode(ps.log_softmax)))(x)
    assert_close(jacobian, np.eye(4) - special.softmax(x)[None])


def test_forward_mode_takes_integers_options_and_pytrees():
    def f(tree, index, *, axis):
        return {"entry": ps.gather(tree["x"], index, axis=axis), "index": index}

    def entry(x):
        return ps.forward_mode(f)({"x": x}, jnp.array([1, 0]), axis=0)["entry"]

    tangent = normals(2, 2, seed=1)
    assert_close(jax.jvp(entry, (normals(2, 2),), (tangent,))[1], tangent[[1, 0], [0, 1]])


def test_forward_mode_nests():
    x = normals(3)
    f = ps.forward_mode(lambda x: ps.log_softmax(x)[0])
    p = special.softmax(x)
    assert_close(jax.jit(jax.jacfwd(jax.jacfwd(f)))(x), np.outer(p, p) - np.diag(p))


BINS = np.float32([-1, 0, 2])
MIXTURE, CHOICES = ps.Mixture(ps.normal, 3), ps.multi_categorical
WITH_REVERSE_RULES = {
    "log_softmax": lambda x: ps.log_softmax(x)[0] + ps.max(x),
    "categorical": lambda x: ps.categorical.log_prob(x, 1) + ps.categorical.kl(x, x[::-1]),
    "multi_categorical": lambda x: CHOICES.log_prob(CHOICES.Params((x, x * x)), [0, 2]),
    "mixture": lambda x: MIXTURE.log_prob(
        MIXTURE.Params(x, [ps.normal.Params([mean], 0.0) for mean in BINS]), [1.0]
    ),
    "two_hot": lambda x: ps.two_hot.mean(x, BINS) + ps.two_hot.loss(x, 0.5, BINS),
    "linalg": lambda x: ps.linalg.logdet(a := jnp.diag(x * x)) + ps.linalg.cholesky(a)[1, 1],
    "distrax": lambda x: (p := ps.distrax_compat.Categorical(x)).entropy() + p.probs[0],
}


@pytest.mark.parametrize("name", WITH_REVERSE_RULES)
def test_jvp_needs_no_wrapper(name):
    @quick_jit
    def value_and_slope(x):
        return jax.jvp(WITH_REVERSE_RULES[name], (x,), (direction,))

    x, direction = normals(2, 3, dtype=np.float64)
    with jax.enable_x64():
        ahead, here, behind = jax.device_get(
            [value_and_slope(x + step * direction) for step in (1e-5, 0, -1e-5)]
        )
    assert_close(here[1], (ahead[0] - behind[0]) / 2e-5)


def test_a_tangent_that_vmap_hides_gets_an_error_that_names_the_wrapper():
    with raises(TypeError, "categorical.entropy: ", "ps.forward_mode"):
        jax.jacfwd(jax.vmap(ps.categorical.entropy))(normals(2, 3))


def test_a_gradient_through_vmap_of_a_head_is_that_of_the_batch():
    def entropy(x):
        return ps.normal.entropy(ps.normal.from_output(x, 1)).sum()

    x = normals(3, 2, 2)
    mapped = jax.jit(jax.grad(lambda x: jax.vmap(entropy)(x).sum()))(x)
    assert_close(mapped, jax.jit(jax.grad(entropy))(x))
