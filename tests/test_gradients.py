"""A CPU's ways of cutting a batch give the gradient of the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from policysample.agents import networks
from tests.support import assert_close, normals, quick_jit

LAYER = networks.Layer(normals(3, 2), normals(2, seed=1))


def squared_error(layer, batch):
    errors = networks.apply([layer], batch["x"]) - batch["y"]
    return (errors**2).mean(), errors.mean(0)


def row_error(layer, row):
    return squared_error(layer, jax.tree.map(lambda x: x[None], row))


@pytest.mark.parametrize(
    "grad",
    [ps.mean_grad(row_error, has_aux=True, per_row=True), jax.grad(squared_error, has_aux=True)],
)
@pytest.mark.parametrize("rows", [256, 4099, 3 * 1500])
def test_least_squares_has_its_closed_form(grad, rows):
    x, y = normals(rows, 3, seed=2), normals(rows, 2, seed=3)
    gradient, aux = quick_jit(grad)(LAYER, {"x": x, "y": y})
    errors = x.astype(float) @ LAYER.weights + LAYER.bias - y
    assert_close(gradient.weights, x.T @ errors / rows, 1e-5)
    assert_close(gradient.bias, errors.mean(0), 1e-5)
    assert_close(aux, errors.mean(0), 1e-5)


def test_a_loss_that_joins_its_rows_is_left_whole():
    def masked_mean(w, batch):
        x, where = batch
        return ps.losses.aggregate((w * x)[:, None], where[:, None]), where.sum()

    x, where = normals(40960) + 1, np.arange(40960) < 10240
    gradient, count = quick_jit(ps.mean_grad(masked_mean, has_aux=True))(1.0, (x, where))
    assert_close(gradient, x[where].mean(dtype=float), 1e-5)
    assert count == 10240


def test_16_bit_chunks_are_summed_in_float32():
    grad = ps.mean_grad(lambda w, x: w.astype(float) * x, per_row=True)
    found = quick_jit(grad)(jnp.bfloat16(1), np.ones(4096 * 300, np.float32))
    assert (found.dtype, found) == (jnp.bfloat16, 1)


def test_rows_on_an_explicit_axis_of_one_device_are_left_whole():
    rows = jax.NamedSharding(jax.make_mesh((1,), ("rows",)), jax.P("rows"))
    x = jax.ShapeDtypeStruct((8192, 3), np.float32, sharding=rows)
    assert jax.eval_shape(networks.apply, [LAYER], x).shape == (8192, 2)
    grad = ps.mean_grad(lambda w, x: (w * x).mean(), per_row=True)
    assert jax.eval_shape(grad, 1.0, x).shape == ()


def test_flags_in_aux_become_a_fraction():
    grad = ps.mean_grad(lambda w, x: (w * x, x < 2048), has_aux=True, per_row=True)
    assert quick_jit(grad)(1.0, np.arange(8192.0))[1] == 0.25


def test_a_row_has_one_loss():
    with pytest.raises(ValueError, match="mean_grad: loss must return a scalar for one row"):
        ps.mean_grad(jnp.multiply, per_row=True)(1.0, np.ones((8, 2)))


@pytest.mark.parametrize("batch", [(np.ones(3), np.ones(4)), 1.0, None])
def test_a_batch_needs_one_leading_axis(batch):
    with pytest.raises(ValueError, match=r"mean_grad: batch must hold arrays \[B, ...\]"):
        ps.mean_grad(lambda w, _: w, per_row=True)(1.0, batch)
