"""A trained policy, from a run's folder."""

import os
from pathlib import Path
from typing import Any

import jax

from policysample.agents import checkpoint, networks
from policysample.agents._runs import _folder, _names, _plan, _progress
from policysample.agents._runs._errors import RunError, bad_input, require_extra, suite_errors
from policysample.agents._runs._experiment import Experiment
from policysample.agents._runs._trained import TrainedPolicy
from policysample.envs import Env
from policysample.heads import Head

# Acting needs none of these, so the user's own need not be named again.
_STAND_INS = {"critic_network": networks.Mlp(), "optimizer": None, "learning_rate": 0.0}


def load(
    folder: str | os.PathLike[str],
    *,
    seed_index: int = 0,
    sweep_index: int = 0,
    env: Env | str | None = None,
    network: Any = None,
    head: Head | str | None = None,
) -> TrainedPolicy:
    """Load the policy in a run's last checkpoint. It needs the `train` extra.

    A file never decides what code is imported. If the run used your own environment, network or
    head, pass it again, as an object or as `"module:name"`.

    Args:
        folder: the run's folder, or its checkpoint.
        seed_index: which of the run's seeds to load, counting from 0.
        sweep_index: which row of a sweep's results to load, counting from 0.
        env: the run's own environment.
        network: the run's own network.
        head: the run's own head.

    Returns:
        A `TrainedPolicy`.

    Raises:
        RunError: if the run's own code is not given, or an index is out of range.
        checkpoint.CheckpointError: if the file is damaged, or does not fit the code that is given.

    Examples:
        >>> policy = ps.agents.load("runs/first")  # doctest: +SKIP
        >>> print(policy.act([0.0, 0.0, 0.1, 0.5]))  # doctest: +SKIP
        1
    """
    experiment, _, state = open_run(folder, env=env, network=network, head=head)
    return member(experiment, state, seed_index, sweep_index)


def open_run(folder: str | os.PathLike[str], **own: Any) -> tuple[Experiment, int, Any]:
    """The run, its number of updates, and a state that holds the actor alone.

    So it opens whatever has become of the layout of the environment's state.
    """
    require_extra("train", "safetensors")
    path = Path(folder).expanduser()
    path = path / _folder.CHECKPOINT if path.is_dir() else path
    saved, updates = _progress.describe(path)
    if unknown := sorted(own.keys() - {"env", "network", "head"}):
        raise TypeError(f"unexpected argument {unknown[0]!r}; a run takes env, network and head")
    given = {k: x for k, x in _STAND_INS.items() if _names.is_own(k, saved["config"].get(k))}
    given |= {name: value for name, value in own.items() if value is not None}
    experiment = _plan.plan(saved["agent"], given, saved)
    with bad_input(), suite_errors(experiment.stored["env"]):
        like = jax.eval_shape(experiment.mapped(experiment.module.init), experiment.inputs(0))
    bare = _only(like, params=_only(like.params, actor=like.params.actor))
    return experiment, updates, checkpoint.load(path, {"state": bare}, partial=True)["state"]


def member(experiment: Experiment, state: Any, seed_index: int, sweep_index: int) -> TrainedPolicy:
    """The policy of one seed and one swept value."""
    counts = {"seed_index": experiment.seeds, "sweep_index": len(experiment.points)}
    for (name, count), index in zip(counts.items(), (seed_index, sweep_index), strict=True):
        if index not in range(count):
            raise RunError(f"`{name}` must be from 0 to {count - 1} in this run, got {index!r}")
    actor, row = state.params.actor, int(sweep_index * experiment.seeds + seed_index)
    if len(experiment.members) > 1:
        actor = jax.tree.map(lambda x: x[row], actor)
    policy = experiment.module.make_policy(experiment.env, experiment.config)
    return TrainedPolicy(experiment.env, policy, actor)


def _only(named_tuple: Any, **kept: Any) -> Any:
    return named_tuple._make(kept.get(name) for name in named_tuple._fields)
