import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from policysample import tape
from tests.support import assert_equal


def loss(p, obs):
    features = jnp.tanh(obs * p["encoder"])
    frozen = lax.stop_gradient(features)
    both = jnp.concatenate([p["log_std"], p["mixed"]])
    std = jnp.exp(jnp.clip(both, -5, 2))
    chosen = jnp.where(p["switch"] > 0, p["taken"], p["spare"] ** 2)
    wasted = jnp.sin(p["idle"])
    del wasted
    return (frozen * p["head"]).sum() + std.sum() + chosen + 0.0 * p["weighted"] + p["table"][0]


@pytest.fixture(scope="module")
def t():
    names = ["encoder", "head", "switch", "taken", "spare", "idle", "weighted"]
    arrays = {"log_std": np.array([3.0, -9.0]), "mixed": np.array([0.0, 4.0]), "table": np.ones(2)}
    return tape.record(loss, dict.fromkeys(names, 1.0) | arrays, np.ones(2), argnums=0)


def test_each_cause_is_named_with_its_line(t):
    found = {
        name[5:-2]: (b.cause, b.node and b.node.source.split()[0])
        for name, b in tape.blocked(t).items()
    }
    assert found == {
        "encoder": ("stop_gradient", "frozen"),
        "log_std": ("clip", "std"),
        "spare": ("where", "chosen"),
        "switch": ("discrete", "chosen"),
        "weighted": ("flat", "return"),
        "idle": ("unused", None),
    }


def test_parameters_that_are_partly_blocked(t):
    found = tape.blocked(t, partly=True)
    assert (found["[0]['mixed']"].cause, found["[0]['table']"].cause) == ("clip", "unused")
    assert_equal(found["[0]['mixed']"].entries, [False, True])
    assert "in 1 of 2 entries" in str(found["[0]['mixed']"])
    assert "[0]['head']" not in found


def clipped_ratio(logits):
    ratio = jnp.exp(jax.nn.log_softmax(logits)[0] + 5)
    return -jnp.minimum(ratio, jnp.clip(ratio, 0.8, 1.2))


def reinforce(log_std):
    action = lax.stop_gradient(jnp.exp(log_std))
    return (action * jnp.clip(log_std, -5, 2)).sum()


@pytest.mark.parametrize("f", [clipped_ratio, reinforce])
def test_a_stop_gradient_beside_an_open_way_is_not_the_cause(f):
    assert tape.blocked(tape.record(f, np.array([3.0, 4.0])))["[0]"].cause == "clip"
