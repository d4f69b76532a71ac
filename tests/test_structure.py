"""What the tuned paths owe their speed to, read from the compiled program and never timed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps

KEY = ps.random.stream(0)
LOGITS = jax.ShapeDtypeStruct((8, 131072), jnp.bfloat16)

needs_barriers = pytest.mark.skipif(
    jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11, 2),
    reason="XLA's CPU backend fuses across barriers",
)


def sample(x):
    return ps.categorical.sample(KEY, x)


def score(x):
    return sum(ps.categorical.log_prob_and_entropy(x, jnp.zeros(x.shape[:-1], int))).sum()


@needs_barriers
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(("f", "most"), [(sample, 0.5), (jax.grad(score), 2.1)])
def test_temporary_memory_as_a_share_of_the_logits(f, most, mapped):
    compiled = jax.jit(jax.vmap(f) if mapped else f).lower(LOGITS).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < most * 2 * LOGITS.size


@pytest.mark.parametrize(
    ("f", "large"),
    [(ps.linalg.cholesky, 32), (jax.grad(ps.linalg.logdet), 49), (ps.linalg.eigh, 32)],
)
def test_only_large_matrices_call_lapack_under_vmap(f, large):
    export = jax.export.export(jax.jit(jax.vmap(f)), platforms=["cpu"])
    calls = ["@lapack_" in export(jnp.zeros((8, n, n))).mlir_module() for n in (4, large)]
    assert calls == [False, True]


def test_a_shuffle_does_not_sort():
    def ids(key):
        return ps.lazy.minibatches(key, ps.lazy.of(jnp.zeros(100)), 10)[0].ids

    assert "stablehlo.sort" not in jax.jit(ids).lower(KEY).as_text()


def test_eager_calls_with_new_values_compile_nothing(caplog):
    def act(seed):
        logits = ps.logits.temperature(np.full((2, 5), seed, np.float32), seed + 0.5)
        logits = ps.logits.top_p(logits, 1 / (seed + 1))
        action = ps.categorical.sample(ps.random.stream(seed), logits, offset=seed + 1)
        return ps.categorical.log_prob_and_entropy(logits, action)

    act(1)
    with jax.log_compiles():
        act(2)
        assert not caplog.records
        jax.jit(lambda: 0)()
        assert caplog.records
