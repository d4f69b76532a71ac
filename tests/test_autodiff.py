import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import policysample as ps
from tests.support import assert_close, normals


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
