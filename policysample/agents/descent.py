"""Gradient steps: on parameters that hold statistics, and on one device or several.

- `optimizer`: an optax transformation.
- `params`: parameters, which may hold `normalization.Statistics`. No optimizer sees those.
- `mesh`: a mesh with `Auto` axes, on which XLA works out the communication; or None.
"""

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, Mesh, NamedSharding

from policysample._core.errors import names_errors, type_error, user_code, value_error
from policysample._core.types import PyTree
from policysample.agents.normalization import Statistics
from policysample.envs import HostState

__all__ = ["explained_variance", "init", "replicate", "shard", "step", "trainable"]


def trainable(params: PyTree) -> PyTree:
    """Return parameters or their gradients, with None in place of each `Statistics`."""
    return jax.tree.map(lambda x: None if _is_statistics(x) else x, params, is_leaf=_is_statistics)


@names_errors
def init(optimizer: optax.GradientTransformation, params: PyTree) -> optax.OptState:
    """Return the optimizer's first state."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise type_error(f"optimizer must return an optax transformation, got {optimizer!r}")
    with user_code():
        return optimizer.init(trainable(params))


@names_errors
def step(
    optimizer: optax.GradientTransformation, params: PyTree, gradients: PyTree, state: PyTree
) -> tuple[PyTree, optax.OptState]:
    """Return the parameters and the optimizer's `state` after one step on these `gradients`."""
    try:
        with user_code():
            updates, state = optimizer.update(trainable(gradients), state, trainable(params))
    except TypeError as error:
        raise type_error(
            "an optimizer gets only the gradients, its state and the parameters, so one that "
            f"needs the loss's value is not supported; this one raised: {error}"
        ) from error
    both = params, optax.apply_updates(trainable(params), updates)
    after = jax.tree.map(lambda x, y: x if _is_statistics(x) else y, *both, is_leaf=_is_statistics)
    return after, state


def explained_variance(values: jax.Array, targets: jax.Array) -> jax.Array:
    """Return the share of the variance of `targets` that `values` explain, or 0 if there is none.

    Examples:
        >>> print(ps.agents.descent.explained_variance(jnp.array([1, 2]), jnp.array([0, 2])))
        0.75
    """
    # Measured from one of them, equal targets have a variance of exactly 0.
    first = targets[(0,) * targets.ndim]
    variance = jnp.square(targets - (first + (targets - first).mean())).mean()
    return jnp.where(variance == 0, 0, 1 - (targets - values).var() / variance)


@names_errors
def shard(tree: PyTree, mesh: Mesh | None, name: str = "num_envs") -> PyTree:
    """Return `tree` with its leading axis, which errors call `name`, split over all the devices."""
    if mesh is None:
        return tree
    if any(isinstance(x, HostState) for x in jax.tree.leaves(tree, lambda x: type(x) is HostState)):
        raise value_error("gymnasium's environments run on the host, so they take only one device")
    if uneven := [len(x) for x in jax.tree.leaves(tree) if len(x) % _checked(mesh).size]:
        raise value_error(f"{name} must be a multiple of the {mesh.size} devices, got {uneven[0]}")
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, jax.P(mesh.axis_names)))


@names_errors
def replicate(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """Return `tree` with a whole copy on each device."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(_checked(mesh), jax.P()))


def _checked(mesh: Mesh) -> Mesh:
    if not isinstance(mesh, Mesh) or set(mesh.axis_types) != {AxisType.Auto}:
        remedy = "use jax.sharding.Mesh(jax.devices(), ('envs',))"
        raise type_error(f"mesh must be a Mesh with Auto axes, got {mesh!r}; {remedy}")
    return mesh


def _is_statistics(x: object) -> bool:
    return isinstance(x, Statistics)
