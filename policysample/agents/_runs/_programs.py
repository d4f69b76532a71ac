"""A run's compiled programs, and the check that it has not diverged."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from policysample.agents._runs._errors import RunError, bad_input, suite_errors
from policysample.agents._runs._experiment import Experiment, in_words

EVAL_EPISODES = 100
# On a GPU, atomic additions make two runs of a program differ, and autotuning two compilations.
_DETERMINISTIC = {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_autotune_level": 0}


def compile_all(experiment: Experiment, devices: int, deterministic: bool) -> tuple[Any, Any, Any]:
    """The first state, and the agent's `step` and `evaluate`. `step` adds `_finite`'s flags."""
    agent, inputs = experiment.module, experiment.inputs(0)
    placement = _placement(experiment, devices)
    jit = functools.partial(jax.jit, compiler_options=_DETERMINISTIC if deterministic else {})

    def checked_step(*args: Any) -> tuple[Any, Any]:
        state, metrics = agent.step(*args, **placement)
        return state, (metrics, _finite(state, metrics))

    with bad_input(), suite_errors(experiment.stored["env"]):
        init = jit(experiment.mapped(agent.init, **placement))
        state = jax.block_until_ready(init(inputs))
        # Fixed shardings make one program serve every update, here and in a resumed process.
        shardings = (jax.tree.map(lambda x: x.sharding, state), None) if placement else None
        step = jit(experiment.mapped(checked_step), out_shardings=shardings)
        evaluate = jit(experiment.mapped(agent.evaluate, episodes=EVAL_EPISODES))
        lowered = [program.lower(inputs, state) for program in (step, evaluate)]
    return state, lowered[0].compile(), lowered[1].compile()


def _finite(state: Any, metrics: Any) -> list[dict[str, jax.Array]]:
    """Whether each part of an update is sound, with the likeliest cause of a fault first."""

    def all_are(test: Any, tree: Any) -> jax.Array:
        return jnp.array([test(x).all() for x in jax.tree.leaves(tree)], bool).all()

    # A NaN in the replay buffer would reach no loss until it was sampled, after many checkpoints.
    obs = state.envs.timestep.obs, state.buffer.obs if hasattr(state, "buffer") else None
    losses = metrics._replace(episode_return=None)._asdict()
    return [
        {"an observation": all_are(lambda x: x == x, obs)},
        *({name: all_are(jnp.isfinite, x)} for name, x in losses.items()),
        # An update's last gradient step comes after its last loss was computed.
        {"a parameter": all_are(jnp.isfinite, state.params)},
    ]


def require_finite(experiment: Experiment, good_updates: int, flags: Any) -> None:
    """Stop the run if any member has diverged."""
    for flag in flags:
        ((name, finite),) = flag.items()
        if not finite.all():
            steps_after = experiment.config.steps_after
            raise RunError(
                f"{name} turned non-finite in the update that ended at step "
                f"{steps_after(good_updates + 1)}, for "
                f"{in_words(experiment.members[finite.argmin()])}; "
                f"the checkpoint holds step {steps_after(good_updates)}"
            )


def _placement(experiment: Experiment, devices: int) -> dict[str, Any]:
    """The `mesh` argument, if there is to be one."""
    if devices == 1:
        return {}
    if experiment.agent != "ppo":
        raise RunError("`devices` is for ppo alone")
    if devices > jax.device_count():
        raise RunError(
            f"`devices` is {devices}, but JAX has {jax.device_count()}; "
            f"on a CPU, set JAX_NUM_CPU_DEVICES={devices}"
        )
    return {"mesh": jax.sharding.Mesh(np.array(jax.devices()[:devices]), ("envs",))}
