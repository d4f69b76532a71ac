import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import policysample as ps
from policysample.agents import networks, ppo, rollout
from policysample.agents.policy import Actor, for_actions
from tests.agents import tasks
from tests.heads.laplace import laplace
from tests.heads.subjects import SUBJECTS
from tests.support import assert_close, assert_equal, assert_trees_close, normals, quick_jit, raises

KEY = ps.random.stream(0)
SMALL = ppo.Config(
    total_steps=120 * 256,
    rollout_length=8,
    minibatches=2,
    hidden_sizes=(16,),
    learning_rate=1e-2,
)


def train(key, env, config):
    return jax.device_get(quick_jit(ppo.train, static_argnums=(1, 2))(key, env, config))


TASKS = {
    "categorical": (tasks.MaskedChoice(), None),
    "multi_categorical": (tasks.Dials(), None),
    "bernoulli": (tasks.Switches(), None),
    "normal": (tasks.Reach(), ps.normal),
    "tanh_normal": (tasks.Reach(), None),
    "multivariate_normal": (tasks.Reach(), ps.multivariate_normal),
    "beta": (tasks.Reach(), ps.beta),
    "dirichlet": (tasks.Allocate(), ps.dirichlet),
    "truncated_normal": (tasks.Reach(), ps.truncated_normal),
    "mixture": (tasks.Reach(), ps.Mixture(ps.tanh_normal, 2)),
    "composite": (tasks.MoveAndAim(), None),
    "manual": (tasks.Unbounded(), laplace),
}


def head_of(name):
    env, head = TASKS[name]
    return for_actions(env.action_spec, head).head


# Most of what a training compiles is the same for any head, so the heads learn side by side.
TEAMS = {
    "defaults": [name for name, (_, head) in TASKS.items() if head is None],
    "chosen": ["normal", "multivariate_normal", "beta", "dirichlet", "truncated_normal", "manual"],
    "estimated entropy": ["mixture"],
}


def test_every_head_has_a_task():
    assert {name for team in TEAMS.values() for name in team} == TASKS.keys() >= SUBJECTS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("team", TEAMS)
def test_learns_with_every_head(team):
    names = TEAMS[team]
    env = tasks.Together(tuple((name, TASKS[name][0]) for name in names))
    head = None if team == "defaults" else ps.Composite({name: head_of(name) for name in names})
    _state, metrics = train(KEY, env, dataclasses.replace(SMALL, head=head, hidden_sizes=(32,)))
    # One illegal action, anywhere in training, would have made these NaN.
    assert np.isfinite(metrics).all()
    for name in names:
        assert getattr(metrics, name)[0] < 0.7, name
        assert getattr(metrics, name)[-1] > 0.9, name
    assert_equal(metrics.steps, 256 * np.arange(1, 121))


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_a_head_acts_and_scores_alone_as_it_does_in_a_team(name):
    env, head = TASKS[name]
    policy = for_actions(env.action_spec, head)
    in_team = for_actions((env.action_spec,), ps.Composite((policy.head,)))
    signs, size = np.float32([[1], [-1]]), policy.output_size
    actor = Actor([networks.Layer(normals(1, size), np.zeros(size, np.float32))])

    @quick_jit
    def run(key, actor):
        legal = jax.vmap(env.legal)(signs[:, 0])
        draw, _ = policy.sample(key, actor, signs, legal)
        taken = legal, draw.action, draw.raw_action
        alone = policy.score(actor, signs, *taken, key=key)[0]
        return draw.log_prob, alone, in_team.score(actor, signs, *zip(taken), key=key)[0]

    sampled, *scored = run(KEY, actor)
    assert np.isfinite(sampled).all()
    assert_close(scored, [sampled] * 2, 1e-4)


@pytest.mark.slow
def test_a_time_limit_bootstraps():
    state, _ = train(KEY, tasks.Endless(), dataclasses.replace(SMALL, gamma=0.5, **tasks.RAW))
    values = quick_jit(networks.apply)(state.params.critic, np.float32([[1], [-1]]))
    assert_close(values, [[2], [2]], 0.02)


@pytest.mark.slow
def test_seeds_under_vmap_equal_a_loop_of_steps():
    env, config = ps.envs.CartPole(), dataclasses.replace(SMALL, total_steps=512)
    keys = ps.random.split(jax.random.key(0))
    both = quick_jit(jax.vmap(lambda key: ppo.train(key, env, config)))
    states, metrics = jax.device_get(both(keys))
    traces = []

    @quick_jit
    def step(key, state):
        traces.append(1)
        return ppo.step(key, state, env, config)

    init = quick_jit(functools.partial(ppo.init, env=env, config=config))
    for seed, key in enumerate(keys):
        state = init(key)
        for update in range(2):
            state, scalars = step(key, state)
            assert_close(scalars, np.array(metrics)[:, seed, update], 1e-4)
        assert_trees_close(state, jax.tree.map(lambda x, seed=seed: x[seed], states), 1e-4)
    assert len(traces) == 1
    assert metrics.value_loss[0, 0] != metrics.value_loss[1, 0]


@pytest.mark.parametrize("name", ps.envs.names())
def test_x64_widens_nothing(name):
    def shapes():
        run = functools.partial(ppo.train, env=ps.envs.make(name), config=SMALL)
        state, _metrics = jax.eval_shape(run, KEY)
        return [leaf.dtype for leaf in jax.tree.leaves((state.params, state.envs.timestep))]

    expected = shapes()
    with jax.enable_x64():
        assert shapes() == expected


@pytest.mark.slow
def test_the_metrics_of_the_critic_and_the_gradient_are_their_formulas():
    env, config = ps.envs.CartPole(), dataclasses.replace(SMALL, epochs=1, minibatches=1)

    def run(key):
        state = ppo.init(key, env, config)
        batch = ppo.collect(ps.random.split(ps.random.fold_in(key, 0))[0], state, env, config)[1]
        rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
        policy = ppo.make_policy(env, config)
        gradient = jax.grad(ppo.loss, has_aux=True)(state.params, rows, policy, config)[0]
        metrics = ppo.step(key, state, env, config)[1]
        return rows, gradient, [metrics.explained_variance, metrics.gradient_norm]

    rows, gradient, actual = jax.tree.map(np.float64, quick_jit(run)(KEY))
    explained = 1 - rows.advantage.var() / (rows.value + rows.advantage).var()
    norm = np.sqrt(sum((x**2).sum() for x in jax.tree.leaves(gradient)))
    assert_close(actual, [explained, norm], 1e-4)


@pytest.mark.slow
def test_a_run_of_a_trillion_steps_counts_them_and_lowers_its_rate():
    def ones(rate):
        constant = optax.stateless(lambda gradients, _: jax.tree.map(jnp.ones_like, gradients))
        return optax.chain(constant, optax.scale_by_learning_rate(rate))

    env = ps.envs.CartPole(time_limit=2)
    config = ppo.Config(total_steps=1e12, rollout_length=32, hidden_sizes=(), optimizer=ones)

    def late(key):
        state = ppo.init(key, env, config)
        envs = state.envs._replace(episodes=jnp.full(32, 2**31 - 3))
        state = state._replace(updates=jnp.int32(3 * config.updates // 4), envs=envs)
        state, metrics = ppo.step(key, state, env, config)
        return state.params.critic[0].bias, metrics.steps, metrics.episodes, metrics.episode_return

    bias, *counts = quick_jit(late)(KEY)
    assert_close(counts, [7.5e11, 2**36, 2])
    assert_close(bias, [-32 * config.learning_rate / 4])


def test_equal_advantages_teach_nothing():
    policy, zeros = ppo.make_policy(tasks.MaskedChoice(), SMALL), np.zeros(512, np.float32)
    actor, critic = ([networks.Layer(np.zeros((1, n)), np.zeros(n))] for n in (3, 1))
    params, action = ppo.Params(Actor(actor), critic), zeros.astype(int)
    batch = ppo.Batch(zeros[:, None], None, action, zeros - np.log(3), zeros, zeros + 9.7, action)
    assert quick_jit(lambda *args: ppo.loss(*args, policy, SMALL))(params, batch)[1][0] == 0


@pytest.mark.slow
def test_evaluation_counts_each_first_episode_whole():
    def balance_or_fall(timestep):
        balance = (timestep.obs * jnp.array([[0.1, 0.5, 10, 2]])).sum(-1) > 0
        return balance.astype(int).at[0].set(0)

    returns = rollout.evaluate(KEY, ps.envs.CartPole(time_limit=50), balance_or_fall, episodes=3)
    assert 8 <= returns[0] <= 11
    assert_equal(returns[1:], [50, 50])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"num_envs": 0}, ValueError, "num_envs must lie in [1,"),
        ({"total_steps": 100.5}, TypeError, "total_steps must be an integer"),
        ({"total_steps": 10**12 + 1}, ValueError, "total_steps must lie in [1, 1000000000000]"),
        ({"epochs": True}, TypeError, "ppo.Config: epochs must be a number, got True"),
        ({"gamma": True}, TypeError, "gamma must be a number, got True"),
        ({"hidden_sizes": (8, True)}, TypeError, "hidden_sizes takes only integers"),
        *(
            ({name: 0}, ValueError, f"{name} of 0 would stop learning; for no limit, use inf")
            for name in ("max_grad_norm", "clip", "clip_high", "value_clip")
        ),
        ({"gamma": 1.5}, ValueError, "gamma must lie in [0, 1]"),
        ({"clip": float("nan")}, ValueError, "clip must lie in"),
        ({"minibatches": 3}, ValueError, "minibatches must divide"),
        ({"head": "normal"}, TypeError, "head must be one such as ps.normal"),
        ({"head": ps.normal}, ValueError, "does not fit the actions Discrete(size=2)"),
        ({"head": ps.multi_categorical}, ValueError, "does not fit the actions"),
    ],
)
def test_bad_configs(changes, error, message):
    with raises(error, message):
        jax.eval_shape(lambda: ppo.init(KEY, ps.envs.CartPole(), ppo.Config(**changes)))
