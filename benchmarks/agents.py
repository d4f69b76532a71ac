"""Rows for whole training runs, against rejax or plain Flax, with equal settings."""

import dataclasses
import functools
import importlib
import itertools
from typing import Any

import jax

import policysample as ps
from benchmarks.case import Case, Contender, Race, named_sizes
from benchmarks.products import Passes, floor
from policysample.agents import networks, ppo, sac

_AGENTS = ("ppo", "sac", "dqn")
# The peers normalize nothing.
_RAW: dict[str, Any] = {"normalize_obs": False, "normalize_rewards": False}


def training(agent: str, env: str, num_envs: int, steps: int, *, must: float) -> Case:
    """`steps` steps from fresh networks, with no evaluation. A race is on gymnax's environment."""
    races: dict[str, Any] = {"PPO": ppo_race, "PPO with Conv": _conv_ppo, "PPO with Gru": _gru_ppo}
    races |= {"SAC": _sac, "DQN": _dqn}
    races |= {f"{name.upper()} alone": functools.partial(_alone, name) for name in _AGENTS}

    def build(_: bool) -> Race:
        race = races[agent](env, num_envs, steps)
        return dataclasses.replace(race, amount=(steps / 1e6, "M steps"))

    shape = f"{env}, {named_sizes(environments=num_envs)}, {steps} steps"
    return Case(agent, shape, build, must, maps=False)


def _alone(name: str, env: str, num_envs: int, steps: int) -> Race:
    """Our own environment and default settings, so that no other package is needed."""
    agent, task = importlib.import_module(f"policysample.agents.{name}"), ps.envs.make(env)
    options = {} if name == "ppo" else {"rollout_length": 125}
    config = agent.Config(total_steps=steps, num_envs=num_envs, **options)
    assert config.steps_after(config.updates) == steps
    train = Contender(lambda key: agent.train(key, task, config)[0].params, [jax.random.key(0)])
    return Race(train, {})


def ppo_race(env: str, num_envs: int, steps: int) -> Race:
    """Both sides return their trained parameters."""
    # rejax clips values, and its continuous policy is a Gaussian with a learned vector of log_std.
    is_continuous = isinstance(ps.envs.Gymnax(env).action_spec, ps.envs.Box)
    options: dict[str, Any] = {"head": ps.normal, "shared_log_std": True} if is_continuous else {}
    config = ppo.Config(total_steps=steps, num_envs=num_envs, value_clip=0.2, **options, **_RAW)
    peer = importlib.import_module("rejax").PPO.create(
        **_shared(env, config),
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": config.hidden_sizes},
        num_steps=config.rollout_length,
        num_epochs=config.epochs,
        num_minibatches=config.minibatches,
        max_grad_norm=config.max_grad_norm,
    )
    inputs, actions = _sizes(env)
    passes = (_ppo_passes(config, _dense(inputs, *config.hidden_sizes, n)) for n in (actions, 1))
    return Race(_ours(ppo, env, config), _rejax(peer), floor(*itertools.chain(*passes)))


def _conv_ppo(env: str, num_envs: int, steps: int) -> Race:
    config = ppo.Config(total_steps=steps, num_envs=num_envs, network=networks.Conv(), **_RAW)
    pixels, actions = _sizes(env)
    # A 3 x 3 kernel fits 64 places of MinAtar's 10 x 10 board.
    patches = [x._replace(rows=64 * x.rows) for x in _ppo_passes(config, [(pixels * 9 // 100, 16)])]
    dense = [x for n in (actions, 1) for x in _ppo_passes(config, _dense(64 * 16, 64, n), True)]
    return Race(_ours(ppo, env, config), _flax(env, "Conv", config), floor(*2 * patches, *dense))


def _gru_ppo(env: str, num_envs: int, steps: int) -> Race:
    config = ppo.Config(total_steps=steps, num_envs=num_envs, network=networks.Gru(), **_RAW)
    inputs, actions = _sizes(env)
    layers = [(inputs, 64), (64, 192), (64, 192)]
    passes = [x for n in (actions, 1) for x in _ppo_passes(config, [*layers, (64, n)])]
    return Race(_ours(ppo, env, config), _flax(env, "Gru", config), floor(*passes))


def _ppo_passes(config: ppo.Config, layers: Any, to_inputs: bool = False) -> list[Passes]:
    descents = config.updates * config.epochs * config.minibatches
    return [
        Passes(config.updates * config.rollout_length, config.num_envs, layers),
        Passes(descents, config.batch_size // config.minibatches, layers, to_inputs, True),
    ]


def _sac(env: str, num_envs: int, steps: int) -> Race:
    config = sac.Config(
        total_steps=steps, num_envs=num_envs, rollout_length=125, capacity=65536, **_RAW
    )
    peer = importlib.import_module("rejax").SAC.create(
        **_shared(env, config),
        hidden_layer_sizes=config.hidden_sizes,
        buffer_size=config.capacity,
        fill_buffer=config.warmup_steps,
        batch_size=config.batch_size,
        polyak=1 - config.tau,
    )
    (inputs, actions), count = _sizes(env), config.updates * config.rollout_length
    actor = Passes(count, config.batch_size, _dense(inputs, *config.hidden_sizes, 2 * actions))
    critics = Passes(2 * count, actor.rows, _dense(inputs + actions, *config.hidden_sizes, 1))
    learning = [x._replace(to_weights=True) for x in (actor, critics)]
    products = floor(actor, critics, critics._replace(to_inputs=True), *learning)
    return Race(_ours(sac, env, config), _rejax(peer), products)


def _dqn(env: str, num_envs: int, steps: int) -> Race:
    from policysample.agents import dqn

    config = dqn.Config(
        total_steps=steps, num_envs=num_envs, rollout_length=125, capacity=65536, n_step=1, **_RAW
    )
    peer = importlib.import_module("rejax").DQN.create(
        **_shared(env, config),
        agent_kwargs={"activation": "relu"},  # Its widths are fixed at those of our default.
        buffer_size=config.capacity,
        fill_buffer=config.warmup_steps,
        batch_size=config.batch_size,
        polyak=1 - config.tau,
    )
    inputs, actions = _sizes(env)
    layers = _dense(inputs, *config.hidden_sizes, actions)
    online = Passes(config.updates * config.rollout_length, config.batch_size, layers)
    products = floor(online._replace(to_weights=True), online, online)
    return Race(_ours(dqn, env, config), _rejax(peer, "q_ts"), products)


def _sizes(env: str) -> tuple[int, int]:
    """The numbers in an observation, and the size of the action space."""
    task = ps.envs.Gymnax(env)
    return jax.eval_shape(task.reset, jax.random.key(0))[1].obs.size, task.action_spec.size


def _dense(*sizes: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise(sizes))


def _shared(env: str, config: Any) -> dict[str, Any]:
    assert config.steps_after(config.updates) == config.total_steps
    return {
        "env": env,
        "num_envs": config.num_envs,
        "total_timesteps": config.total_steps,
        "eval_freq": config.total_steps,
        "learning_rate": config.learning_rate,
        "gamma": config.gamma,
        "skip_initial_evaluation": True,
    }


def _ours(agent: Any, name: str, config: Any) -> Contender:
    env = ps.envs.Gymnax(name)
    return Contender(lambda key: agent.train(key, env, config)[0].params, [jax.random.key(0)])


def _rejax(peer: Any, network: str = "actor_ts") -> dict[str, Contender]:
    peer = peer.replace(eval_callback=lambda *_: ())

    def train(key: jax.Array) -> Any:
        return getattr(peer.train(key)[0], network).params

    return {"rejax": Contender(train, [jax.random.key(0)])}


def _flax(env: str, network: str, config: ppo.Config) -> dict[str, Contender]:
    peer = importlib.import_module("benchmarks.flax_ppo")
    train = functools.partial(peer.train, name=env, network=getattr(peer, network), config=config)
    return {"Flax": Contender(train, [jax.random.key(0)])}
