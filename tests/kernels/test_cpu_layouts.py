"""The layouts that a CPU takes for many short rows change no draw and no derivative."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import policysample as ps
from policysample._kernels.special.normal import log_tail
from policysample._kernels.special.tanh import log_tanh_derivative
from policysample._kernels.xla.elementwise import elementwise, where_rare
from policysample._kernels.xla.exp import short_log1p
from policysample.heads._kit import as_request
from tests.support import as_float64, assert_close, assert_equal, inf, nan, normals, quick_jit


def noise(key, offset, batch, samples, size):
    request = as_request(key, samples, offset, (batch, size))
    return request.uniforms((batch, size)), request.normals((batch, size))


@quick_jit
def words_of(key):
    return ps.random.bits(key, 256)


def by_hand(key, offset, batch, samples, size):
    uniforms = (np.asarray(words_of(key)) % 2**23) / 2**23
    radius, angle = np.sqrt(-2 * np.log(uniforms[::2])), 2 * np.pi * uniforms[1::2]
    gaussian = np.c_[radius * np.sin(angle), radius * np.cos(angle)].ravel()
    rows = slice(offset * samples * size, (offset + batch) * samples * size)
    return [
        x[rows].reshape(batch, samples, size).swapaxes(0, 1) for x in (uniforms + 2**-24, gaussian)
    ]


@pytest.mark.parametrize(
    ("calls", "mapped", "shape"),
    [
        (2, "keys", (25, 1, 3)),  # A few long draws, of an odd length.
        (24, "keys", (1, 1, 3)),  # Many short ones.
        (24, "offsets", (1, 2, 3)),  # Rows that start in either half of a block.
        (3, "offsets", (25, 1, 3)),  # Rows that start at odd positions.
    ],
)
def test_pairs_are_the_streams_numbers_in_order(calls, mapped, shape):
    keys, offsets = np.uint32([[i, 7] for i in range(calls)]), np.arange(calls)
    if mapped == "keys":
        actual = quick_jit(jax.vmap(lambda key: noise(key, 0, *shape)))(keys)
        expected = [by_hand(key, 0, *shape) for key in keys]
    else:
        actual = quick_jit(jax.vmap(lambda offset: noise(keys[0], offset, *shape)))(offsets)
        expected = [by_hand(keys[0], offset, *shape) for offset in offsets]
    uniforms, gaussian = np.swapaxes(expected, 0, 1)
    assert_equal(actual[0], uniforms)
    assert_close(actual[1], gaussian)


def test_flattened_rows_keep_their_places_and_a_left_out_one_passes_no_nan():
    x, y = normals(17, 3), normals(1, 3, seed=1)
    x[0] = nan
    value, vjp = quick_jit(lambda x, y: jax.vjp(lambda *a: elementwise(jnp.hypot, *a), x, y))(x, y)
    to_x, to_y = quick_jit(lambda f, g: f(g))(vjp, np.float32(~np.isnan(x)))
    assert_close(value, np.hypot(x, y))
    assert_close(to_x, np.nan_to_num(x / np.hypot(x, y)))
    assert_close(to_y, np.nansum(y / np.hypot(x, y), 0, keepdims=True))


def test_a_rare_branch_under_vmap_has_its_values_and_two_derivatives():
    def f(x):
        return where_rare(x > 5, log_tail, (x,), x**3)

    everything = quick_jit(jax.vmap(lambda x: [f(x), jax.grad(f)(x), jax.grad(jax.grad(f))(x)]))
    for x in np.float32([[1, 2, 3], [1, 6, 3]]):
        z = as_float64(x)
        hazard = stats.norm.pdf(z) / stats.norm.sf(z)
        rare = special.log_ndtr(-z), -hazard, hazard * (z - hazard)
        assert_close(everything(x), np.where(z > 5, rare, [z**3, 3 * z**2, 6 * z]), 1e-4)


def test_a_rare_branch_passes_no_nan_from_the_entries_that_it_skips():
    def total(x):
        return where_rare(x > 0, jnp.sqrt, (x,), -x).sum()

    assert_close(quick_jit(jax.grad(total))(np.float32([-1, 0, 4])), [-1, -1, 0.25])


def test_the_short_logarithms_keep_their_digits():
    x = np.r_[np.linspace(-0.5, 1, 1001), np.logspace(-30, 0), -0.5 * np.logspace(-30, 0)].astype(
        "f4"
    )
    np.testing.assert_allclose(jax.jit(short_log1p)(x), np.log1p(as_float64(x)), 2e-7)
    x = np.r_[np.linspace(-12, 12, 1001), 1e30, inf, -inf, nan].astype("f4")
    size = np.abs(as_float64(x))
    assert_close(
        jax.jit(log_tanh_derivative)(x), 2 * (np.log(2) - size - np.log1p(np.exp(-2 * size))), 3e-7
    )
