"""What a run gives to any agent that keeps to the protocol."""

import collections
import dataclasses
import importlib
import json
import re
import sys
import threading
from pathlib import Path
from types import ModuleType, SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import policysample as ps
from examples import actor_critic
from policysample.agents import RunError, ppo, sac
from policysample.agents._runs import _programs
from policysample.agents.networks import Conv
from policysample.cli import main
from tests.cli import counting
from tests.cli.counting import TASK
from tests.cli.runs import COUNTING, VERSION_1, contents, first_config, rows, scalars
from tests.support import assert_close, assert_equal, assert_trees_close, raises

pytestmark = [pytest.mark.unoptimized, pytest.mark.usefixtures("compiles_once")]
ROOT = Path(__file__).parents[2]


def train(agent=counting, env=TASK, **options):
    return ps.agents.train(agent, env, **{"out": "run", "progress": False} | options)


def changed(**members):
    """The counting agent, under its own name, with other members. None leaves one out."""
    agent = ModuleType(counting.__name__)
    vars(agent).update({k: x for k, x in (vars(counting) | members).items() if x is not None})
    return agent


def with_metrics(metrics):
    return changed(step=lambda key, state, env, config: (state, metrics))


def with_fields(**defaults):
    fields = [(name, "NotImported", dataclasses.field(default=x)) for name, x in defaults.items()]
    options = {"bases": (counting.Config,), "frozen": True}
    return changed(Config=dataclasses.make_dataclass("Config", fields, **options))


def column(name, file="metrics.csv"):
    return np.float64([row[name] for row in rows("run", file)])


def test_each_update_of_each_member_gets_a_new_key_and_its_steps(no_curve):
    seen = []
    run = train(seeds=2, sweep={"rate": [1, 0.5]}, callback=seen.append)
    assert type(run.metrics) is type(seen[0]) is dict
    assert_equal(run.metrics["steps"], np.tile(10 * np.arange(1, 7), (4, 1)))
    assert_equal(run.metrics["loss"], np.outer([1, 1, 0.5, 0.5], np.arange(1, 7)))
    draws = run.metrics["draw/uniform"]
    assert len(set(draws[:2].ravel())) == 12
    assert_equal(draws[:2], draws[2:])
    assert [*rows("run")[0]] == ["steps", "loss", "draw/uniform", "rate", "seed", "swept_rate"]
    assert_equal(np.transpose([x["loss"] for x in seen]), run.metrics["loss"])

    # Text and tuples come back from the file as they were, and a default function needs no name.
    again = train(resume=True, steps=8e1)
    assert_equal(again.metrics["loss"][:, -1], [8, 8, 4, 4])
    policy = ps.agents.load("run", agent=counting, env=TASK, sweep_index=1)
    assert policy.config == counting.Config(total_steps=80, rate=0.5)
    assert_close(policy.act(0.0), [np.tanh(4 - 3)])
    with raises(RunError, "its own agent, tests.cli.counting", "name it again with `agent`"):
        ps.agents.load("run", env=TASK)


def test_a_named_tuple_keeps_its_type_and_a_run_may_be_very_long(no_curve):
    kind = collections.namedtuple("Metrics", "flag")

    def stop(metrics):
        assert isinstance(metrics, kind)
        if metrics.steps > 2**32:
            raise StopIteration

    sizes = {"steps": 1e12, "rollout_length": 5e8}
    with pytest.raises(StopIteration):
        train(with_metrics(kind(True)), callback=stop, **sizes)
    assert [*rows("run")[-1].values()] == ["5000000000", "1", "0"]


def test_evaluations_play_the_same_episodes_and_keep_the_best():
    options = {"eval_every": 15, "eval_episodes": 400, "seeds": 2, "sweep": {"peak": [2, 5]}}
    run = train(**options)
    steps, greedy, error, sampled = (
        column(name, "eval.csv").reshape(-1, 4)
        for name in ("steps", "eval_return", "eval_stderr", "sampled_return")
    )
    assert_equal(steps[:, 0], [20, 30, 50, 60])
    # Every member meets the same observations, so only its own actions set it apart.
    luck = greedy + np.tanh(steps / 10 - [2, 2, 5, 5]) ** 2
    assert_close(luck, np.full((4, 4), luck[0, 0]), 1e-5)
    assert abs(luck[0, 0]) < 4 * 0.05
    assert_close(error, np.full((4, 4), 1 / 20), 0.01)
    assert_close(sampled, greedy - 1, 0.4)
    assert_close(run.summary["eval_returns"], greedy[-1])
    assert_close(run.summary["eval_stderrs"], error[-1])
    assert contents("run")["curve.png"].startswith(b"\x89PNG")

    train(resume=True, steps=70)
    own = {"agent": counting, "env": TASK, "best": True}
    totals = [ps.agents.load("run", **own, sweep_index=i).params["total"] for i in (0, 1)]
    assert totals == [2, 5]
    assert_close(ps.agents.evaluate("run", **own)["eval_returns"], luck[0], 1e-5)


def test_the_standard_error_beside_the_seeds_mean_is_that_means_own(capsys, monkeypatch):
    def init(key, env, config):
        params = {"total": jax.random.normal(key) - 4}
        return counting.State(params, params, 0)

    bars = []
    monkeypatch.setattr("matplotlib.axes.Axes.errorbar", lambda *args, **_: bars.append(args[3]))
    monkeypatch.setattr(counting, "init", init)
    flags = ["--seeds", "5", "--sweep", "peak=2,30", "--eval-every", "60", "--eval-episodes", "1e3"]
    assert main([*COUNTING, *flags, "--tensorboard"]) == 0
    summary, lines = (
        json.loads(contents("run")["summary.json"]),
        capsys.readouterr().out.split("\n"),
    )
    errors = [stats.sem(x["eval_returns"]) for x in summary["sweep_results"]]
    assert errors[0] > 2 * max(summary["eval_stderrs"])
    assert_close([x["eval_stderr"] for x in summary["sweep_results"]], errors)
    assert_close(np.ravel(bars[::2]), errors)
    assert_close(scalars("run/tensorboard/peak=2.0", "eval_stderr"), [[60, errors[0]]])
    assert f"(standard error {errors[0]:.3g}; seeds from" in lines[1]
    # Far from the peak the seeds agree, and only the episodes leave the mean in doubt.
    assert ["episodes that they share" in line for line in lines[1:3]] == [False, True]


def test_a_seed_that_diverged_is_no_part_of_the_standard_error(no_curve):
    def init(key, env, config):
        # The first seed diverges at either rate, and the second only at the higher one.
        total = (jax.random.key_data(key)[None] == keys).all(1) @ jnp.array([9.0, 3.0, 1.0])
        return counting.State({"total": total}, {}, 0)

    def step(key, state, env, config):
        return state, {"loss": jnp.sqrt(8 - config.rate * state.params["total"])}

    keys = np.stack([jax.random.key_data(ps.random.jax_key(ps.random.stream(i))) for i in range(3)])
    run = train(changed(init=init, step=step), seeds=3, sweep={"rate": [1, 4]}, steps=10)
    two_left, one_left = run.summary["sweep_results"]
    assert_equal(np.isnan(run.summary["eval_returns"]), [1, 0, 0, 1, 1, 0])
    assert_close(two_left["eval_stderr"], stats.sem(two_left["eval_returns"][1:]))
    assert_close(one_left["eval_stderr"], one_left["eval_stderrs"][2])


def endless(reward, **options):
    def step(key, state, action):
        return 0, 0, reward, False

    spec = TASK.action_spec
    return ps.envs.define(reset=lambda key: (0, 0), step=step, action_spec=spec, **options)


def test_a_long_episode_is_played_to_its_time_limit(no_curve):
    summary = train(env=endless(0.1, time_limit=150_000), eval_episodes=2).summary
    assert_close(summary["eval_return"], 15_000, 1e-4)
    assert summary["eval_cut"] == 0


def test_an_episode_that_never_ends_on_the_host_is_cut_soon_and_counted(
    capsys, monkeypatch, no_curve
):
    monkeypatch.setattr(ps.agents.rollout, "_STEPS_ON_THE_HOST", 2000)
    assert main([*COUNTING[:2], "gymnasium:CliffWalking-v1", "--eval-episodes", "2"]) == 0
    printed = capsys.readouterr()
    assert "eval_return -1000.00 (2 episodes were cut)" in printed.out
    assert "2 of 2 evaluated episodes were cut after 1000 steps" in printed.err


def test_a_long_evaluation_says_that_it_is_running(monkeypatch):
    lines, printed = [], threading.Event()
    monkeypatch.setattr(_programs, "_SILENT_SECONDS", 0.01)
    monkeypatch.setattr("builtins.print", lambda line, file: (lines.append(line), printed.set()))
    played = ps.agents.rollout.Episodes(np.zeros(3), np.zeros(3, bool), {})
    _programs.wait_for_episodes(lambda: printed.wait(60) and played, TASK, 3, True)
    assert lines[0].startswith("evaluating 3 episodes of at most 100000 steps")


def test_a_copy_of_ppo_has_its_presets(monkeypatch):
    Path("my_ppo.py").write_text(Path(ppo.__file__).read_text())
    monkeypatch.syspath_prepend(".")
    original, copied = (
        dataclasses.asdict(first_config(agent, train, agent, "gymnax:Breakout-MinAtar", lam=0.5))
        for agent in (ppo, importlib.import_module("my_ppo"))
    )
    assert original == copied
    assert (copied["minibatches"], copied["lam"]) == (16, 0.5)


def test_a_member_that_diverges_is_marked_and_the_others_go_on(capsys, no_curve):
    assert main([*COUNTING, "--sweep", "rate=1,1e38", "--steps", "50"]) == 0
    printed = capsys.readouterr()
    assert "loss turned non-finite in the update that ended at step 40, for seed 0" in printed.err
    assert printed.out.splitlines()[2].split() == ["1e+38", "diverged"]
    assert main([*COUNTING, "--resume", "--steps", "60"]) == 0
    assert_close(column("loss")[::2], np.arange(1, 7))
    assert_close(column("loss")[1::2], [1e38, 2e38, 3e38, *[np.nan] * 3])
    summary = json.loads(contents("run")["summary.json"])
    assert summary["diverged"] == [
        {"seed": 0, "rate": 1e38, "index": 1, "step": 40, "cause": "loss"}
    ]
    assert [x is None for x in summary["eval_returns"]] == [False, True]
    last_good = ps.agents.load("run", agent=counting, env=TASK, sweep_index=1).params
    assert_close(last_good["total"], 3e38)


def test_a_run_starts_from_anothers_parameters_and_its_target_follows(no_curve):
    train(out="first")
    run = train(init_from="first", seeds=2, sweep={"rate": [1, 0.5]})
    assert_equal(run.metrics["loss"][:, 0], [7, 7, 6.5, 6.5])
    assert_equal(run.state.target["total"], np.full(4, 6))
    assert_equal(run.state.updates, np.full(4, 6))
    each = train(init_from="run", overwrite=True, seeds=2, sweep={"rate": [1, 0.5]})
    assert_equal(each.state.target["total"], [12, 12, 9, 9])
    with raises(RunError, "the run has a metric draw/uniform"):
        train(with_metrics({"loss": 0.0, "rate": 0.0}), out="first", resume=True)
    # A job's script passes the same arguments every time.
    assert_equal(train(init_from="first", resume=True).metrics["loss"], each.metrics["loss"])


@pytest.mark.slow
def test_sac_starts_from_an_older_run_on_another_environment(no_curve):
    sizes = {"hidden_sizes": (4,), "steps": 16, "rollout_length": 8, "warmup_steps": 8}
    options = {"learning_rate": 0, "capacity": 64, "init_from": VERSION_1 / "sac", **sizes}
    state, before = (
        train(sac, ps.envs.Pendulum(7), **options).state,
        ps.agents.load(VERSION_1 / "sac"),
    )
    assert_trees_close(state.params, before.params, 0)
    assert_trees_close(state.target_critics, before.params.critics)


@pytest.mark.parametrize(
    ("agent", "fragment"),
    [
        (changed(act=None, init=None), "the agent tests.cli.counting lacks init and act"),
        (changed(Config=dict), "Config must be a frozen dataclass that extends"),
        (
            changed(Config=type("Config", (ppo.Config,), {"__annotations__": {"x": int}})),
            "dataclass",
        ),
        (with_fields(seed=0), "may not have a field seed, which is the run's"),
        (changed(init=lambda *_: {"params": 0.0}), "pytree with an attribute params"),
        (changed(init=lambda *_: SimpleNamespace(params=0.0)), "pytree with an attribute params"),
        (changed(step=lambda key, state, *_: state), "must return (state, metrics)"),
        (
            changed(step=lambda key, state, *_: (state._replace(updates=0.5), {})),
            "updates as float32",
        ),
        (with_metrics({"loss": np.zeros(3)}), "the metric loss must be a scalar, got (3,)"),
        (with_metrics({"loss": {"actor": 0.0}}), "the metric loss must be a scalar"),
        (with_metrics((0.0, 1.0)), "must be a dict or a named tuple, got tuple"),
        (with_metrics({"=1+1": 0.0}), "a metric's name must be a word"),
        (with_metrics({"a,b": 0.0}), "a metric's name must be a word"),
    ],
)
def test_a_bad_agent_is_refused_before_anything_compiles(agent, fragment, caplog):
    with jax.log_compiles(), raises(RunError, fragment):
        train(agent)
    assert not [record for record in caplog.records if "Compiling" in record.message]
    assert not any(Path().iterdir())


def test_a_config_derives_its_fields_once_and_for_each_swept_value(no_curve):
    @dataclasses.dataclass(frozen=True)
    class Config(counting.Config):
        base: float = 1.0

        def __post_init__(self):
            object.__setattr__(self, "rate", self.rate * self.base / self.num_envs)

    agent = changed(Config=Config)
    train(agent, sweep={"base": [2, 6]})
    assert_equal(train(agent, resume=True, steps=70).metrics["loss"][:, -1], [7, 21])
    with raises(RunError, "changes when it is made from its own fields"):
        train(agent, config=Config(), out="other")


def test_any_field_can_be_set_and_keeps_the_rest_of_its_default(monkeypatch):
    agent = with_fields(network=Conv(hidden_sizes=(8,)), span=(0.0, 1.0), tag=None, speed=1.0)
    texts = {"network.activation": "elu", "span": "0.5,2", "tag": "a", "squash": "jax.nn:relu"}
    monkeypatch.setitem(sys.modules, "mine", agent)
    flags = [f"--set={name}={text}" for name, text in texts.items()]
    config = first_config(agent, main, ["train", "mine", "CartPole-v1", *flags, "--sweep=speed=2"])
    assert (config.network, config.span, config.tag) == (Conv(None, (8,), "elu"), (0.5, 2), "a")
    assert (config.squash, config.speed) == (jax.nn.relu, 2)


def test_a_game_that_reports_its_losses_has_not_diverged():
    def init(key, env, config):
        timestep = ps.envs.Timestep(jnp.zeros(1), 0.0, False, False, 0.0, info={"loss": False})
        return counting.State({"total": 0.0}, timestep, 0)

    agent = with_metrics({"loss": np.nan, "actor_loss": np.nan})
    with raises(RunError, "actor_loss turned non-finite"):
        train(changed(init=init, step=agent.step))


def test_an_object_with_memory_is_an_agent(no_curve):
    class Counting:
        Config, init, step = counting.Config, *map(staticmethod, (counting.init, counting.step))

        def initial_carry(self, batch_size, config):
            return jnp.ones((batch_size, 1))

        def act(self, key, params, obs, legal, env, config, carry):
            return carry, carry + 1

    paying = ps.envs.define(
        reset=lambda key: (0, 0),
        step=lambda key, state, action: (0, 0, action[0], False),
        action_spec=TASK.action_spec,
        time_limit=3,
    )
    assert train(Counting(), paying).summary["eval_return"] == 1 + 2 + 3
    policy = ps.agents.load("run", agent=Counting(), env=paying)
    assert policy.act(0, carry=policy.act(0)[1])[0] == 2


def test_the_manuals_agent_is_the_example():
    page = (ROOT / "docs" / "own-agent.md").read_text()
    assert (
        re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
        == Path(actor_critic.__file__).read_text()
    )


@pytest.mark.slow
def test_the_manuals_agent_learns_from_the_command_and_acts(no_curve):
    flags = ["examples/actor_critic.py", "CartPole-v1", "--steps", "5e4", "--seeds", "2"]
    assert main(["train", *flags, "--sweep", "learning_rate=0,1e-3", "--out", "run"]) == 0
    untrained, trained = json.loads(contents("run")["summary.json"])["sweep_results"]
    assert min(trained["eval_returns"]) > 150 > max(untrained["eval_returns"])
    policy = ps.agents.load("run", agent=actor_critic, sweep_index=1)
    assert_equal(policy.act([[0, 0, 0.1, 1], [0, 0, -0.1, -1]]), [1, 0])
