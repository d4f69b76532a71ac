"""What an actor holds beside its network's parameters, and how that changes inputs and outputs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from policysample.agents import _parts, _statistics
from policysample.heads import Head


class Actor(NamedTuple):
    """`params.actor` when there is more to it than a network. A part that is not used is None.

    Attributes:
        network: the network's parameters.
        log_std: the learned vector of `shared_log_std`.
        bias: a learned shift of the network's outputs, which starts an action that has only one
            bound at that bound.
        obs_statistics: for each leaf of an observation that is normalized, its running `count`,
            `mean` and `variance`. The optimizer does not see them.
        return_statistics: the same for the discounted return, by which rewards are normalized.
    """

    network: Any
    log_std: Any = None
    bias: Any = None
    obs_statistics: Any = None
    return_statistics: Any = None


def whole(actor: Any) -> Actor:
    """An `Actor`, also for one that is only a network's parameters."""
    return actor if isinstance(actor, Actor) else Actor(actor)


def with_statistics(actor: Any, source: Any) -> Any:
    """`actor` with the statistics of `source`, or with none if that is None."""
    if not isinstance(actor, Actor):
        return actor
    source = whole(source)
    return actor._replace(
        obs_statistics=source.obs_statistics, return_statistics=source.return_statistics
    )


def normalized(actor: Any, obs: Any) -> Any:
    """The observations as the networks get them."""
    if (statistics := whole(actor).obs_statistics) is None:
        return obs
    return jax.tree.map(
        lambda x, of_x: x if of_x is None else _statistics.standardize(of_x, x), obs, statistics
    )


def scaled_rewards(actor: Any, rewards: jax.Array) -> jax.Array:
    """The rewards in float32. They are not centered, which would change the best policy."""
    if (statistics := whole(actor).return_statistics) is None:
        return rewards.astype(jnp.float32)
    return _statistics.standardize(statistics, rewards, center=False)


def head_inputs(actor: Any, outputs: jax.Array, shared: tuple[int, ...]) -> jax.Array:
    """The network's outputs, shifted, and with the shared `log_std` at the positions `shared`."""
    actor, rows = whole(actor), outputs.shape[:-1]
    if actor.bias is not None:
        outputs += jnp.broadcast_to(actor.bias, outputs.shape)
    if not shared:
        return outputs
    flat = jnp.concatenate([outputs, jnp.broadcast_to(actor.log_std, (*rows, len(shared)))], -1)
    places = [*(i for i in range(flat.shape[-1]) if i not in shared), *shared]
    return flat if places == sorted(places) else flat[..., np.argsort(places)]


def log_std_outputs(head: Head, spec: Any) -> tuple[int, ...]:
    """The positions of the outputs that `from_output` turns into a field named `log_std`."""

    def total(flat: jax.Array) -> jax.Array:
        leaves = jax.tree.leaves_with_path(_parts.from_output(head, flat, spec))
        names = (jax.tree_util.keystr(path[-1:], simple=True) for path, _ in leaves)
        found = (x.sum() for name, (_, x) in zip(names, leaves, strict=True) if name == "log_std")
        return sum(found, jnp.float32(0))

    with jax.ensure_compile_time_eval():
        flat = jnp.zeros((1, head.output_size(_parts.size(spec))), jnp.float32)
        positions = np.flatnonzero(np.asarray(jax.grad(total)(flat)))
    if not positions.size:
        raise ValueError(
            "policy.for_actions: shared_log_std needs a head whose parameters have a log_std, "
            f"such as ps.normal, got {getattr(head, '__name__', head)} for the actions {spec}"
        )
    return tuple(positions.tolist())
