import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import policysample as ps
from policysample import lazy
from tests.lazy.test_tensor import KEY, X
from tests.support import assert_trees_close, quick_jit


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_sources_ids_and_buffers(kind):
    def run(x, ids):
        t = lazy.of(x)
        total = lazy.minibatches(KEY, t, 2).scan(lambda s, b: (s, lazy.materialize(b)), 0)[1]
        gradient = jax.grad(lambda x: lazy.materialize(lazy.of(x)[ids]).sum())(x)
        buffer = ps.replay.init(obs=x, action=[0] * 4, capacity=16, prioritized=True)
        for i in range(2):
            flags = {"terminated": ids < 0, "truncated": ids > 1}
            buffer = ps.replay.add(buffer, obs=x + i, action=ids, reward=ids, final_obs=-x, **flags)
        buffer = ps.replay.set_priorities(buffer, ids, ids + 1)
        batch = (
            ps.replay.sample_prioritized(KEY, buffer, 4, gamma=0.5),
            ps.replay.sample(KEY, buffer, 4, gamma=0.5),
        )
        return lazy.materialize((t[:2], t[ids])), total, gradient, batch

    args = X[:4], np.array([3, 0, 0, 2])
    expected = quick_jit(run)(*args)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])):
        assert_trees_close(quick_jit(run)(*jax.device_put(args, jax.P("x"))), expected)
