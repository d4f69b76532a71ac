"""Rows for `policysample train ppo CartPole-v1` as a user meets it: a whole process."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import policysample
from benchmarks import commits
from benchmarks.case import Case, Process, Race

_RELEASE, _RELEASE_COMMIT = "0.2.0", "165913f"
_OURS = Path(policysample.__file__).parents[1]
# `train` is what the command calls. Each script prints the seconds that do not count.
_WHOLE_RUN = """
import time, policysample.cli, policysample as ps
ends = []
ps.agents.train("ppo", "CartPole-v1", seed={seed}, callback=lambda _: ends.append(time.time()))
print((ends[-1] - ends[0]) * len(ends) / (len(ends) - 1))
"""
_UNTIL_SOLVED = """
import os, policysample.cli, policysample as ps
def stop_if_solved(metrics):
    if metrics.episode_return >= 475:
        print(0, flush=True), os._exit(0)
ps.agents.train("ppo", "CartPole-v1", seed={seed}, callback=stop_if_solved)
"""
# The settings of rejax's configs/gymnax/cartpole.yaml. A seed that fails counts as solved at its end.
_REJAX = """
import os, jax, rejax
def stop_if_solved(returns):
    if returns.mean() >= 475:
        print(0, flush=True), os._exit(0)
ppo = rejax.PPO.create(
    env="CartPole-v1", agent_kwargs=dict(activation="tanh"), num_envs=5, num_steps=100,
    num_epochs=5, num_minibatches=5, learning_rate=7.5e-4, max_grad_norm=0.5,
    total_timesteps=100_000, eval_freq=1000,
)
def evaluate(*arguments, play=ppo.eval_callback):
    jax.debug.callback(stop_if_solved, play(*arguments)[1])
jax.block_until_ready(jax.jit(ppo.replace(eval_callback=evaluate).train)(jax.random.key({seed})))
print(0)
"""


def outside_the_updates(*, warm: bool, must: float) -> Case:
    """Imports, compiling, the evaluation and the run's files, against the last release."""

    def build(_: bool) -> Race:
        released = _process(_WHOLE_RUN, commits.library_at(_RELEASE_COMMIT), warm=False)
        return Race(_process(_WHOLE_RUN, _OURS, warm), {_RELEASE: released})

    return Case("the time outside the updates", _which(warm), build, must, maps=False)


def until_solved(*, warm: bool, must: float) -> Case:
    """Ours stops on the return of its training episodes, and rejax on that of an evaluation."""

    def build(_: bool) -> Race:
        return Race(_process(_UNTIL_SOLVED, _OURS, warm), {"rejax": _process(_REJAX, _OURS, False)})

    return Case("the time to a return of 475", _which(warm), build, must, maps=False)


def _which(warm: bool) -> str:
    return "a second run" if warm else "a first run"


def _process(script: str, library: Path, warm: bool) -> Process:
    """Each measurement has the next seed. Unless `warm`, it finds no compiled program."""
    seeds, cache = itertools.count(), tempfile.TemporaryDirectory()

    def seconds() -> float:
        # Python's and matplotlib's own caches stay, as they would for a user.
        settings = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
        settings |= {"PYTHONPATH": str(library), "MPLCONFIGDIR": cache.name}
        with tempfile.TemporaryDirectory() as folder:
            settings["XDG_CACHE_HOME"] = cache.name if warm else folder
            command = [sys.executable, "-c", script.format(seed=next(seeds))]
            start = time.perf_counter()
            done = subprocess.run(
                command, cwd=folder, env=settings, capture_output=True, check=True
            )
            return time.perf_counter() - start - float(done.stdout.split()[-1])

    if script != _REJAX:
        seconds()
    return Process(seconds)
