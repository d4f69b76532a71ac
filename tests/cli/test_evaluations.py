"""What an evaluation reports, where it is played, and who is told."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from policysample.agents import RunError, rollout
from tests.cli import counting
from tests.cli.runs import rows, scalars
from tests.support import assert_equal, raises

pytestmark = [pytest.mark.unoptimized, pytest.mark.usefixtures("no_curve")]
TINY = {"num_envs": 2, "rollout_length": 4, "minibatches": 1, "hidden_sizes": (), "progress": False}


def paying(pay, name="time", size=2, **options):
    """Pays for three steps. Only the critic is told how much."""

    def observed(time):
        return {"time": jnp.float32(time), "pay": jnp.float32(pay)}

    return ps.envs.define(
        reset=lambda key: (0, observed(0)),
        step=lambda key, t, _: (t + 1, observed(t + 1), pay, t == 2, {name: pay * (t + 1)}),
        action_spec=ps.envs.Discrete(size),
        **options,
    )


@pytest.mark.slow
def test_evaluations_are_played_on_eval_env_and_report_their_info():
    env, other, told = paying(1), paying(10), []
    options = {"out": "run", "seeds": 2, "eval_every": 8, "tensorboard": True, "obs_keys": ["time"]}
    options |= TINY | {"on_evaluation": lambda *x: told.append(x)}
    run = ps.agents.train("ppo", env, eval_env=other, steps=16, **options)
    assert (run.summary["eval_return"], run.summary["eval_info"]) == (30, {"time": 30})
    assert_equal(run.metrics.time, np.full((2, 2), 3))
    assert [(x["steps"], x["time"]) for x in rows("run", "eval.csv")] == [
        (steps, "30.0") for steps in ("8", "8", "16", "16")
    ]
    assert scalars("run/tensorboard", "eval_time") == [(8, 30), (16, 30)]
    assert scalars("run/tensorboard", "time") == [(8, 3), (16, 3)]
    assert [results["steps"].tolist() for results, _ in told] == [[8, 8], [16, 16]]
    first, last = (policies[1].actor.network[0].weights for _, policies in told)
    assert_equal(last, run.state.params.actor.network[0].weights[1])
    assert (first != last).any()

    policy = ps.agents.load("run", env=env)
    assert policy.act({"time": 1.0}) == policy.act({"time": 1.0, "pay": 5.0})
    with raises(ValueError, "asks for ['time'], but the observation has the keys ['pay']"):
        policy.act({"pay": 5.0})
    assert ps.agents.evaluate("run", env=env, eval_env=paying(2))["eval_info"] == {"time": 6}
    with raises(RunError, "its own eval_env"):
        ps.agents.evaluate("run", env=env)
    with raises(RunError, "its own eval_env"):
        ps.agents.train("ppo", env, steps=24, resume=True, **options)
    with raises(RunError, "this eval_env does not do what the run's own did"):
        ps.agents.train("ppo", env, eval_env=env, steps=24, resume=True, **options)
    ps.agents.train("ppo", env, eval_env=other, steps=24, resume=True, **options)
    assert [results["steps"][0] for results, _ in told] == [8, 16, 24]


def test_the_only_evaluation_is_announced_with_one_policy():
    told = []
    options = TINY | {"on_evaluation": lambda *x: told.append(x), "eval_env": "CartPole-v1"}
    run = ps.agents.train("ppo", ps.envs.CartPole(time_limit=2), out="run", steps=8, **options)
    [(results, policy)] = told
    assert (results["steps"], results["eval_return"]) == (8, run.summary["eval_return"])
    assert results["eval_return"] > 7
    assert policy.act(np.zeros(4)) in (0, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_env": paying(1, size=3)}, "`eval_env` must have the observations and actions"),
        ({"eval_env": "CartPole-v1"}, "`eval_env` must have the observations and actions"),
        ({"eval_env": paying(1, "eval_return")}, "an info may not be named 'eval_return'"),
        ({"on_evaluation": 1}, "on_evaluation must be a function"),
    ],
)
def test_bad_input_is_refused(options, message):
    with raises(RunError, message):
        ps.agents.train("ppo", paying(1), out="run", **TINY | options)


def test_a_leaked_tracer_is_not_blamed_on_a_sweep_that_does_not_exist():
    kept = []
    jax.eval_shape(kept.append, 1.0)
    with pytest.raises(RunError, match="unexpected tracer") as caught:
        ps.agents.train("ppo", paying(kept[0]), out="run", **TINY)
    assert "swept" not in str(caught.value)


def test_the_info_is_that_of_the_first_episodes_last_step():
    env = ps.envs.define(
        reset=lambda key: (0, 0),
        step=lambda key, x, a: (x + a, 0, 0, x + a >= 4, {"x": x + a}),
        action_spec=ps.envs.Discrete(9),
    )
    act = lambda _, t: (jnp.array([5, 3, 1]) * (t < 2), t + 1)  # noqa: E731
    played = rollout.play(jax.random.key(0), env, act, episodes=3, max_steps=5, carry=0)
    assert_equal(played.info["x"], [5, 6, 2])


def test_the_agents_of_one_episode_count_once_in_its_standard_error():
    env = ps.envs.define(
        reset=lambda key: (jax.random.normal(key), jnp.zeros(2)),
        step=lambda key, x, _: (x, jnp.zeros(2), x + jnp.arange(2), True),
        action_spec=ps.envs.Discrete(2),
        agents=2,
    )
    run = ps.agents.train(counting, env, eval_episodes=800, progress=False)
    # 400 episodes with a deviation of 1. Their 800 agents would give 0.04.
    assert abs(run.summary["eval_stderr"] - 0.05) < 0.005
