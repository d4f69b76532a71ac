"""The notebooks' policy-gradient recipes, against plain float64 loops.

Linear maps stand in for the networks, and every axis has a length of its own.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import special

import policysample as ps
from tests.support import as_float64, assert_close, normals, quick_jit

ROOT = Path(__file__).parents[1]
KEY, LINEAR = jax.random.key(0), SimpleNamespace(apply=lambda weights, obs: obs @ weights)


def notebook(name, *starts, **names):
    """The names that the cells which hold these words define."""
    cells = json.loads((ROOT / "notebooks" / f"{name}.ipynb").read_text(encoding="utf-8"))["cells"]
    names |= {"jax": jax, "jnp": jnp, "ps": ps, "optax": optax, "networks": LINEAR}
    for start in starts:
        (source,) = (x for cell in cells if start in (x := "".join(cell["source"])))
        exec(source, names)
    return names


def advantages(weights, steps):
    found = np.zeros(steps["reward"].shape)
    for env in range(found.shape[1]):
        later = 0.0
        for t in reversed(range(len(found))):
            step = {name: x[t, env] for name, x in steps.items()}
            after = 0 if step["terminated"] else step["final_obs"] @ weights[:, 0]
            error = 0.1 * step["reward"] + 0.99 * after - step["obs"] @ weights[:, 0]
            goes_on = not (step["terminated"] or step["truncated"])
            later = found[t, env] = error + 0.99 * 0.95 * later * goes_on
    return found


def ppo_loss(params, start, steps):
    """With the advantages and targets of the critic `start`."""
    advantage, terms = advantages(start, steps), []
    mean, std = advantage.mean(), advantage.std()
    for index in np.ndindex(advantage.shape):
        obs, gain = steps["obs"][index], (advantage[index] - mean) / std
        logs = special.log_softmax(obs @ params["actor"])
        ratio = np.exp(logs[int(steps["action"][index])] - steps["log_prob"][index])
        error = obs @ params["critic"][:, 0] - (obs @ start[:, 0] + advantage[index])
        policy = -min(ratio * gain, np.clip(ratio, 0.8, 1.2) * gain)
        terms.append(policy + error**2 / 2 + 0.01 * np.exp(logs) @ logs)
    return np.mean(terms)


def assert_gradient(found, loss, params):
    for name, weights in params.items():
        direction = normals(*weights.shape, seed=9, dtype=float)
        ahead, behind = (loss(params | {name: weights + x * direction}) for x in (1e-6, -1e-6))
        assert_close((as_float64(found[name]) * direction).sum(), (ahead - behind) / 2e-6, 1e-5)


def test_the_ppo_notebook_descends_ppos_loss():
    def step(key, state, action):
        """A random walk that pays for its action, and ends in both ways."""
        final, noise = state + jax.random.normal(key, (4,)), jax.random.uniform(key, (2,))
        after = (
            ps.envs.CartPole()
            .reset(key)[1]
            ._replace(
                obs=jnp.where((noise < 0.2).any(), 0.5, final),
                final_obs=final,
                reward=5.0 * action,
                terminated=noise[0] < 0.2,
                truncated=noise[1] < 0.2,
            )
        )
        return after.obs, after

    sizes = {"NUM_ENVS": 5, "LENGTH": 11, "env": SimpleNamespace(step=step), "head": ps.categorical}
    names = notebook("2-ppo", "def value(", "def rollout(", "def loss(", **sizes)
    old = {"actor": normals(4, 3) / 4, "critic": normals(4, 1, seed=1)}
    new = {name: x + normals(*x.shape, seed=2) / 8 for name, x in old.items()}

    @quick_jit
    def run(obs):
        _, _, steps, after = names["rollout"](KEY, old, obs, obs)
        batch = ps.lazy.materialize(ps.lazy.of(steps, batch_axes=2))
        ends = {name: getattr(after, name) for name in ("terminated", "truncated", "final_obs")}
        return jax.value_and_grad(names["loss"])(new, batch), steps | ends, after.reward

    (loss, gradient), steps, reward = run(normals(5, 4, seed=3))
    steps = jax.tree.map(as_float64, steps | {"reward": reward})
    assert (steps["terminated"] > steps["truncated"]).any()
    assert (steps["terminated"] < steps["truncated"]).any()
    old, new = jax.tree.map(as_float64, (old, new))
    logs = special.log_softmax(steps["obs"] @ old["actor"], -1)
    assert_close(steps["log_prob"], np.choose(steps["action"].astype(int), logs.transpose(2, 0, 1)))
    assert_close(loss, ppo_loss(new, old["critic"], steps), 1e-5)
    assert_gradient(gradient, lambda x: ppo_loss(x, old["critic"], steps), new)


def test_the_tours_loss_is_reinforce_over_the_legal_actions():
    legal, logits = np.array([True, True, False, True]), normals(4)
    names = notebook("1-tour", "def loss(", legal=legal, logits=logits, masked=logits)

    def loss(params):
        logs = special.log_softmax(params["logits"][legal])
        return -2 * logs[2] + 0.01 * np.exp(logs) @ logs

    gradient = quick_jit(jax.grad(names["loss"]))(logits, 3, 2.0)
    assert_gradient({"logits": gradient}, loss, {"logits": as_float64(logits)})
