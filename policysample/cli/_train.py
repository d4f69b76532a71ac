"""`policysample train`."""

import argparse
import dataclasses
import functools
import importlib.metadata
import platform
import time
from typing import Any

import jax
from tqdm import tqdm

import policysample
from policysample import envs, random
from policysample.agents import ppo
from policysample.cli import _run_folder

_EVAL_EPISODES = 100
# Where the defaults, which suit CartPole, do not.
_PRESETS: dict[str, dict[str, Any]] = {
    "Pendulum-v1": {"gamma": 0.95, "epochs": 8, "learning_rate": 2e-3, "entropy_weight": 0.0},
}


def train(options: argparse.Namespace) -> None:
    """Train, evaluate, and write the run's folder."""
    env = envs.make(options.env)
    preset = _PRESETS.get(options.env, {})
    config = ppo.Config(total_steps=options.steps, num_envs=options.num_envs, **preset)
    if options.out is None:
        folder = _run_folder.new(f"{options.agent}-{options.env}-seed{options.seed}")
    else:
        folder = _run_folder.claim(options.out, overwrite=options.overwrite)
    key, eval_key = random.stream(options.seed), random.stream(options.seed, subsequence=1)

    def compiled(function: Any, *arguments: Any, **keywords: Any) -> Any:
        bound = functools.partial(function, env=env, config=config, **keywords)
        return jax.jit(bound).lower(*arguments).compile()

    steps, returns = [], []
    with (
        _run_folder.metrics_writer(folder, ppo.Metrics._fields) as write_row,
        tqdm(total=config.updates * config.batch_size, unit="step", unit_scale=True) as bar,
    ):
        bar.set_postfix_str("compiling")
        started = time.perf_counter()
        state = compiled(ppo.init, key)(key)
        step = compiled(ppo.step, key, state)
        evaluate = compiled(ppo.evaluate, eval_key, state, episodes=_EVAL_EPISODES)
        ready = time.perf_counter()
        bar.unpause()
        for _ in range(config.updates):
            state, metrics = step(key, state)
            metrics = jax.device_get(metrics)
            write_row(metrics)
            steps.append(int(metrics.steps))
            returns.append(float(metrics.episode_return))
            bar.set_postfix_str(f"return {returns[-1]:.1f}", refresh=False)
            bar.update(config.batch_size)
    eval_return = float(jax.device_get(evaluate(eval_key, state)).mean(dtype=float))
    finished = time.perf_counter()

    summary = {
        "agent": options.agent,
        "env": options.env,
        "seed": options.seed,
        "steps": steps[-1],
        "eval_return": eval_return,
        "eval_episodes": _EVAL_EPISODES,
        "compile_seconds": round(ready - started, 3),
        "run_seconds": round(finished - ready, 3),
        "config": dataclasses.asdict(config),
        "device": jax.devices()[0].device_kind,
        "versions": _versions(),
    }
    _run_folder.write_summary(folder, summary)
    title = f"{options.agent.upper()} on {options.env}, seed {options.seed}"
    _run_folder.write_curve(folder, title, steps, returns)
    print(f"eval_return {eval_return:.1f} over {_EVAL_EPISODES} greedy episodes; see {folder}")


def _versions() -> dict[str, str]:
    packages = ("jax", "jaxlib", "optax", "numpy")
    return {
        "policysample": policysample.__version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in packages},
    }
