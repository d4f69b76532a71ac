"""Large batches on one device are worked through in tiles."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from policysample._kernels.eigh import library
from policysample._kernels.linalg.batches import in_tiles
from policysample._kernels.xla import backend
from tests.linalg.matrices import easy_batch
from tests.support import as_float64, assert_close, assert_equal, quick_jit


def test_these_tests_run_on_one_device():
    assert not backend.may_be_sharded()


def test_tiles_cover_a_batch_that_they_do_not_divide():
    a, sizes = easy_batch(3, 7, n=2), set()

    def f(tile):
        sizes.add(len(tile))
        return {"negated": -tile, "corner": tile[:, 0, 0]}

    result = in_tiles(f, 4, jnp.asarray(a))
    assert sizes == {4}
    assert_equal(result["negated"], -a)
    assert_equal(result["corner"], a[..., 0, 0])


def test_logdet_and_its_gradient_under_vmap():
    a = easy_batch(3, 97, n=6)
    a[2, 46, 1, 1] = -1
    values, inverses = quick_jit(jax.vmap(jax.vmap(jax.value_and_grad(ps.linalg.logdet))))(a)
    a = as_float64(a)
    expected, inverted = np.linalg.slogdet(a).logabsdet, np.linalg.inv(a)
    expected[2, 46] = inverted[2, 46] = np.nan
    assert_close(values, expected)
    assert_close(inverses, inverted)


@pytest.mark.parametrize("n", [4, 8])
def test_cholesky_under_vmap(n):
    a = easy_batch(261, n=n)
    expected, pivots = np.linalg.cholesky(as_float64(a)), np.full(len(a), -1)
    logdets = np.linalg.slogdet(as_float64(a)).logabsdet
    a[260, 2, 2], expected[260], logdets[260], pivots[260] = -1, np.nan, np.nan, 2
    both = quick_jit(jax.vmap(lambda a: (ps.linalg.try_cholesky(a), ps.linalg.logdet(a))))
    (lower, failed), values = both(np.where(np.tri(n, dtype=bool), a, 0))
    assert_close(lower, expected)
    assert_equal(failed, pivots)
    assert_close(values, logdets)


def test_eigh():
    a = easy_batch(261, n=8)
    values, vectors = map(as_float64, quick_jit(ps.linalg.eigh)(a))
    assert_close(values, np.linalg.eigvalsh(as_float64(a)), 1e-5)
    assert_close(vectors * values[:, None] @ vectors.mT, a, 1e-5)


@pytest.mark.parametrize("n", [5, pytest.param(16, marks=pytest.mark.slow)])
def test_the_gradient_of_cholesky_with_a_cotangent_that_is_not_mapped(n):
    a = easy_batch(261, n=n)
    a[260, 2, 2] = -1
    last_root = quick_jit(jax.vmap(jax.grad(lambda a: ps.linalg.cholesky(a)[-1, -1])))(a)
    # That entry is inverse[-1, -1] ** -0.5.
    column = np.linalg.inv(as_float64(a))[:, -1]
    expected = column[:, :, None] * column[:, None] / 2 / abs(column[:, -1:, None]) ** 1.5
    expected[260] = np.nan
    assert_close(last_root, expected)


def test_cusolver_gets_a_large_batch_in_chunks(monkeypatch):
    monkeypatch.setattr(library, "_CHUNK", 4)
    a = easy_batch(3, 5, n=3) * np.arange(1, 16, dtype="f4").reshape(3, 5, 1, 1)
    values, vectors = map(as_float64, quick_jit(library.in_chunks)(a))
    assert_close(vectors * values[..., None, :] @ vectors.mT, a, 2e-5)


def test_no_call_of_cusolver_takes_millions_of_matrices():
    export = jax.export.export(jax.jit(jax.vmap(ps.linalg.eigh)), platforms=["cuda"])
    text = export(jax.ShapeDtypeStruct((2**11 + 1, 2**10, 4, 4), "f4")).mlir_module()
    (batch,) = re.findall(r"custom_call @cusolver.*\(tensor<([\dx]+)x4x4xf32>\)", text)
    assert np.prod(list(map(int, batch.split("x")))) <= 2**20
