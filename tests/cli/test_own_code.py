"""A run knows its own code again by what that does, and not by what it is called."""

import dataclasses
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import policysample as ps
from policysample.agents import RunError, networks
from policysample.agents._runs import _experiment, _probes
from policysample.cli import main
from tests.agents.tasks import Custom
from tests.cli import counting
from tests.cli.runs import VERSION_2, contents
from tests.cli.test_any_agent import changed, with_fields
from tests.support import assert_close, raises

pytestmark = [pytest.mark.unoptimized, pytest.mark.usefixtures("no_curve")]
TINY = {"steps": 16, "num_envs": 2, "rollout_length": 8, "epochs": 1, "minibatches": 1}


class Walk:
    """Every instance has the same `repr`."""

    action_spec = ps.envs.Box(1, -1.0, 1.0)

    def __init__(self, sign=1, time_limit=20):
        def step(key, x, action):
            return x + action, x + action, -sign * abs(x[0]), False

        env = ps.envs.define(
            reset=lambda key: (x := jax.random.normal(key, 1), x),
            step=step,
            action_spec=self.action_spec,
            time_limit=time_limit,
        )
        self.reset, self.step = env.reset, env.step


def flax(activation):
    return networks.from_flax(lambda n: nn.Sequential([nn.Dense(4), activation, nn.Dense(n)]))


def code():
    """New objects each time, which all do the same."""
    return {
        "env": Walk(),
        "network": flax(nn.tanh),
        "critic_network": flax(nn.relu),
        "head": Custom(ps.tanh_normal),
        "optimizer": lambda rate: optax.adamw(rate, weight_decay=0.1),
        "learning_rate": optax.linear_schedule(1e-3, 0, 1000),
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("own")
    return ps.agents.train("ppo", **code(), **TINY, out=out, progress=False)


@pytest.mark.slow
def test_the_same_code_is_known_again_and_other_code_is_refused(trained):
    before = contents(shutil.copytree(trained.folder, "run"))
    others = [
        ("env", Walk(sign=-1)),
        ("env", Walk(time_limit=25)),
        ("network", flax(nn.relu)),
        ("critic_network", flax(nn.relu6)),
        ("head", Custom(ps.beta)),
        ("optimizer", lambda rate: optax.adamw(rate, weight_decay=0.2)),
        ("learning_rate", optax.linear_schedule(1e-3, 0, 1100)),
    ]
    same = code()
    for name, other in others:
        with raises(RunError, f"this {name} does not do what the run's own did"):
            ps.agents.train("ppo", **same | {name: other}, out="run", resume=True)
    assert contents("run") == before
    again = ps.agents.train("ppo", **same, out="run", resume=True, progress=False)
    assert again.summary["eval_return"] == trained.summary["eval_return"]

    to_act = {name: same[name] for name in ("env", "network", "head")}
    for name, other in (others[2], others[4]):
        with raises(RunError, f"this {name} does not do"):
            ps.agents.load("run", **to_act | {name: other})
    # Another environment may be meant, and acting needs no critic.
    actual = ps.agents.evaluate("run", **to_act | {"env": Walk(sign=-1)})
    assert_close(actual["eval_return"], -trained.summary["eval_return"])


@pytest.mark.parametrize("flags", [["--head", "beta"], ["--network", "conv"]])
def test_a_built_in_part_is_not_taken_for_another(flags, capsys):
    assert main(["eval", str(VERSION_2 / "sac"), *flags]) == 1
    assert f"the checkpoint has {flags[0][2:]}" in capsys.readouterr().err
    assert ps.agents.load(VERSION_2 / "sac", head="tanh_normal").policy.head is ps.tanh_normal
    with raises(RunError, "the checkpoint has network None"):
        ps.agents.load(VERSION_2 / "sac", network=networks.Mlp((4,), "tanh"))


def test_an_agent_that_acts_otherwise_is_refused(compiles_once):
    options = {"env": counting.TASK, "out": "run", "progress": False}
    ps.agents.train(counting, squash=jnp.sin, **options)
    other = changed(act=lambda *args: -counting.act(*args))
    with raises(RunError, "this agent does not do what the run's own did"):
        ps.agents.train(other, squash=jnp.sin, resume=True, **options)
    for agent, own, message in (
        (other, {"squash": jnp.sin}, "this agent does not do what the run's own did"),
        (counting, {"squash": jax.nn.relu}, "does not do what the run's own did"),
        (counting, {}, "name it again with `squash`"),
    ):
        with raises(RunError, message):
            ps.agents.load("run", agent=agent, env=counting.TASK, **own)
    names = ["--agent", counting.__name__, "--env", f"{counting.__name__}:TASK"]
    assert main(["eval", "run", *names, "--set", "squash=jax.numpy:sin"]) == 0
    policy = ps.agents.load("run", agent=changed(), env=counting.TASK, squash=jnp.sin)
    assert_close(policy.act(0.0), [jnp.sin(3.0)])


@pytest.mark.parametrize(
    ("first", "other"),
    [
        (optax.sgd(10.0), None),
        (optax.adam(1e-2), optax.adam(2e-2)),
        (jax.nn.elu, jax.nn.relu),
        (lambda a, b: a - b, lambda a, b: a * b),
    ],
)
def test_code_that_only_an_agents_step_uses_is_known_too(first, other):
    agent = with_fields(rule=optax.adam(1e-3))

    def experiment(saved=None, **received):
        return _experiment.plan({"agent": agent, "env": "CartPole-v1"} | received, saved)

    before = experiment(rule=first)
    like = jax.eval_shape(lambda: counting.init(None, None, None))
    probes = {"rule": _probes.probe("rule", before, like)}
    _probes.require_same(probes, experiment(before.settings, rule=first), like, {})
    now = experiment(before.settings, **{"rule": other} if other else {})
    with raises(RunError, "this rule does not do what the run's own did"):
        _probes.require_same(probes, now, like, {})


@dataclasses.dataclass(frozen=True)
class NeverResets(ps.envs.CartPole):
    def step(self, key, state, action):
        physics = state.physics + jnp.array([0.1, 0, 0, 0])
        terminated = physics[0] > 2.4
        return state._replace(physics=physics), ps.envs.Timestep(
            physics, 1.0, terminated, False, physics
        )


def test_a_run_refuses_an_environment_that_never_resets(tmp_path):
    with raises(RunError, "the environment never resets", "ps.envs.define"):
        ps.agents.train(counting, NeverResets())
    assert not any(tmp_path.iterdir())
