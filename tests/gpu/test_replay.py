"""An H100's program for prioritized replay draws as the CPU's does, and works in place."""

import jax
import numpy as np

from benchmarks import h100
from policysample import replay
from tests.support import assert_trees_close
from tests.test_replay_priorities import KEY, fresh, largest_copy, learning


def test_a_learning_loop():
    def run(seed):
        buffer = learning(fresh(seed), seed)[0]
        return buffer.priorities, replay.sample_prioritized(KEY, buffer, 64, gamma=0.9, beta=0.5)

    seed = np.int32(3)
    assert_trees_close(h100.on_the_cpu(run, seed)(seed), jax.jit(run)(seed))
    assert largest_copy(h100.compile_for_h100(run, seed)[1]) < 250
