"""Test a stored run on new episodes."""

import dataclasses
import os
from typing import Any

import jax

from policysample import envs
from policysample._core.arguments import as_count
from policysample.agents._runs import _load
from policysample.agents._runs._errors import RunError, bad_input, suite_errors
from policysample.agents._runs._experiment import Experiment
from policysample.agents._runs._plan import MAX_ENVS
from policysample.agents._runs._programs import EVAL_EPISODES


def evaluate(
    folder: str | os.PathLike[str],
    *,
    episodes: int = EVAL_EPISODES,
    seed: int | None = None,
    **own: Any,
) -> dict[str, Any]:
    """Run greedy episodes from a run's last checkpoint, as `policysample eval` does.

    Nothing is written. With the defaults, it repeats the evaluation at the end of training.

    Args:
        folder: the run's folder, or its checkpoint.
        episodes: the number of episodes for each seed and swept value, at most 65536.
        seed: decides the episodes. None takes the run's seed.
        **own: the run's own `env`, `network` and `head`, as `load` takes them.

    Returns:
        The run's settings and results under the names in `summary.json`, such as `eval_return`.

    Examples:
        >>> ps.agents.evaluate("runs/first", episodes=10)["eval_return"]  # doctest: +SKIP
        500.0
    """
    with bad_input():
        if as_count("episodes", episodes, least=1) > MAX_ENVS:
            raise RunError(f"episodes must be at most {MAX_ENVS}, got {episodes}")
    experiment, updates, state = _load.open_run(folder, **own)
    keyed = experiment if seed is None else dataclasses.replace(experiment, seed=seed)
    run = experiment.mapped(experiment.module.evaluate, episodes=episodes)
    with suite_errors(experiment.stored["env"]):
        returns = jax.jit(run)(keyed.inputs(1), state)
    return summarize(experiment, updates, jax.device_get(returns))


def watch(
    folder: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    seed: int | None = None,
    seed_index: int = 0,
    sweep_index: int = 0,
    **own: Any,
) -> float:
    """Save one greedy episode of a run to look at, as `policysample eval --watch` does.

    Args:
        folder: the run's folder, or its checkpoint.
        path: the file to write, of the kind that `ps.envs.save_episode` makes for the environment.
        seed: decides the episode. None takes the run's seed.
        seed_index: which of the run's seeds to watch, counting from 0.
        sweep_index: which row of a sweep's results to watch, counting from 0.
        **own: the run's own `env`, `network` and `head`, as `load` takes them.

    Returns:
        The sum of the rewards in the recording, which has at most 1000 steps.

    Examples:
        >>> ps.agents.watch("runs/first", "episode.gif")  # doctest: +SKIP
        500.0
    """
    experiment, _, state = _load.open_run(folder, **own)
    trained = _load.member(experiment, state, seed_index, sweep_index)
    carry = None

    def act(timestep: envs.Timestep) -> Any:
        nonlocal carry
        chosen = trained.act(timestep.obs, legal=timestep.legal, carry=carry)
        action, carry = chosen if trained.recurrent else (chosen, None)
        return action

    with bad_input(), suite_errors(experiment.stored["env"]):
        key = experiment.key(experiment.seed if seed is None else seed, 1)
        return envs.save_episode(key, experiment.env, act, path)


def summarize(experiment: Experiment, updates: int, returns: Any) -> dict[str, Any]:
    """The settings, and the results of each member's evaluation episodes."""
    means = experiment.by_point(returns).mean(-1, dtype=float)
    results = [
        {**point, "eval_return": float(row.mean()), "eval_returns": row.tolist()}
        for point, row in zip(experiment.points, means, strict=True)
    ]
    return {
        "title": experiment.title,
        **experiment.stored,
        "steps": experiment.config.steps_after(updates),
        "eval_return": float(means.mean()),
        "eval_returns": means.ravel().tolist(),
        "eval_episodes": returns.shape[-1],
        "sweep_results": results if experiment.sweep else [],
    }
