"""How the states and settings of older formats become today's.

Format 4 has statistics of integer observations, a `Conv`'s `channels_first`, an `Mlp`'s
`layer_norm`, brax's metrics, and more of a run's settings.
Format 3 has every actor inside an `Actor`, and more fields in `Envs`, `Timestep`, `Batch`
and the metrics. Format 2 gave SAC's critics actions in [-1, 1], where format 1 had them unscaled.
"""

import functools
import re
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np

from policysample import envs
from policysample._core.errors import type_error
from policysample._core.types import PyTree
from policysample.agents import _bounds

# The fields that format 3 added, with values that mean "unknown". A length stays negative.
_ADDED: dict[str, dict[str, float]] = {
    "rollout.Envs": {"running_length": -(2**31), "last_length": 0, "discounted_return": 0},
    **dict.fromkeys(
        ("ppo.Metrics", "sac.Metrics"),
        dict.fromkeys(("episode_length", "explained_variance", "gradient_norm"), np.nan),
    ),
}
_NETWORKS_ADDED: dict[Any, Any] = {"conv": {"channels_first": False}, "mlp": {"layer_norm": False}}
_OPTIONAL = {"policy.Actor": ("obs_statistics", "return_statistics"), "ppo.Batch": ("ended",)}


def name_of(path: tuple[object, ...]) -> str:
    """The name in a checkpoint of the array or the node at this path."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def settings(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's stored settings, with what those of older releases left unsaid."""
    if "integer_statistics" in stored:
        return stored
    stored = stored if "own" in stored else _settings_of_version_3(stored)
    config = {
        name: x | _NETWORKS_ADDED.get(x.get("kind"), {}) if _is_network(name, x) else x
        for name, x in stored["config"].items()
    }
    return stored | {"config": config, "integer_statistics": False}


def _is_network(name: str, value: Any) -> bool:
    return name.endswith("network") and isinstance(value, dict)


def _settings_of_version_3(stored: dict[str, Any]) -> dict[str, Any]:
    config = {"normalize_obs": False, "normalize_rewards": False} | stored["config"]
    # Then every name but a built-in head's stood for the user's own code.
    own = [name for name, x in config.items() if isinstance(x, str)]
    own = [name for name in own if name != "head" or not config[name].isidentifier()]
    # And each seed was evaluated on episodes of its own.
    return {"sweep": {}, **stored, "config": config, "own": own, "eval_seed": None}


def without_unsaved_parts(like: PyTree, saved: Collection[str]) -> PyTree:
    """`like`, with None for the optional parts that the file lacks."""

    def pruned(path: tuple[object, ...], node: PyTree) -> PyTree:
        unsaved = [
            field
            for field in _optional(node)
            if jax.tree.leaves(getattr(node, field))
            and not any(name.startswith(name_of((*path, field))) for name in saved)
        ]
        return node._replace(**dict.fromkeys(unsaved)) if unsaved else node

    like = without_integer_statistics(like, saved)
    return jax.tree.map_with_path(pruned, like, is_leaf=lambda node: bool(_optional(node)))


def without_integer_statistics(tree: PyTree, saved: Collection[str] = ()) -> PyTree:
    """`tree` as before format 4, when networks got integers as they were. `saved` ones stay."""

    def is_added(node: object) -> bool:
        return _kind(node) == "normalization._IntegerStatistics"

    def pruned(path: tuple[object, ...], node: PyTree) -> PyTree:
        return None if is_added(node) and name_of((*path, "mean")) not in saved else node

    return jax.tree.map_with_path(pruned, tree, is_leaf=is_added)


def unknown_info(like: PyTree, saved: Collection[str]) -> dict[str, np.ndarray]:
    """NaN for the sums of brax's metrics, and the info from them, which an older file lacks."""
    leaves = {name_of(path): x for path, x in jax.tree.leaves_with_path(like)}
    if not any("/info/metric_sums/" in name for name in leaves):
        return {}
    unsaved = (name for name in leaves.keys() - saved if re.search(r"\b(last_)?info/", name))
    return {name: np.full(leaves[name].shape, np.nan, np.float32) for name in unsaved}


def to_version_3(like: PyTree, saved: Collection[str]) -> tuple[dict[str, str], dict[str, Any]]:
    """For the arrays of `like` that an older file lacks: their old names, or else their values."""
    moved, added = {}, {}
    for path, x in jax.tree.leaves_with_path(like):
        if (name := name_of(path)) in saved:
            continue
        for kind, before, field, after in _fields_on(path, like):
            if kind == "policy.Actor" and field == "network":
                moved[name] = name_of((*before, *after))
            elif kind == "ppo.Batch" and field == "raw_action":
                olds = [name_of((*before, old, *after)) for old in ("draw", "action")]
                moved[name] = olds[0] if olds[0] in saved else olds[1]
            elif field == "final_legal":
                moved[name] = name_of((*before, "legal", *after))
            elif field in _ADDED.get(kind, ()):
                added[name] = np.full(x.shape, _ADDED[kind][field], x.dtype)
    return moved, added


def _fields_on(path: Any, like: PyTree) -> Iterator[tuple[str, Any, str, Any]]:
    """Each of our named tuples along a path: its kind, the path to it, the field, and the rest."""
    node = like
    for i, key in enumerate(path):
        if kind := _kind(node):
            yield kind, path[:i], key.name, path[i + 1 :]
        is_child = functools.partial(lambda parent, x: x is not parent, node)
        node = dict(jax.tree.leaves_with_path(node, is_leaf=is_child))[key,]


def _kind(node: object) -> str:
    """Such as `sac.State`. It goes by name, since a run imports no algorithm."""
    package, _, module = type(node).__module__.rpartition(".")
    return f"{module}.{type(node).__name__}" if package in (__package__, envs.__name__) else ""


def _optional(node: object) -> tuple[str, ...]:
    return _OPTIONAL.get(_kind(node), ())


def to_version_2(tree: PyTree, action_spec: PyTree, metadata: Any) -> PyTree:
    """Convert each `sac.State` and `sac.Params` in a pytree of NumPy arrays."""

    def is_sac(node: object) -> bool:
        return _kind(node) in ("sac.State", "sac.Params")

    def units() -> np.ndarray:
        is_run = isinstance(metadata, dict) and metadata.keys() == {"experiment", "updates"}
        is_known = is_run and action_spec is None
        spec = envs.make(metadata["experiment"]["env"]).action_spec if is_known else action_spec
        if spec is None or not all(isinstance(box, envs.Box) for box in jax.tree.leaves(spec)):
            raise type_error(
                "these SAC critics are of format 1, and take unscaled actions; to convert them, "
                f"pass action_spec=env.action_spec, which is made of Box; got {spec!r}"
            )
        scales = [_bounds.center_and_radius(box) for box in jax.tree.leaves(spec)]
        return np.hstack(scales).astype(float)[..., None]

    def converted(node: PyTree) -> PyTree:
        is_params = _kind(node) == "sac.Params"
        params, targets, optimiser = (node, None, None) if is_params else node[:3]
        # A partial load may leave out any field.
        critics = params.critics if params and jax.tree.leaves(params.critics) else targets
        if not jax.tree.leaves(critics):
            return node
        center, radius = units()

        def rescaled(critics: PyTree) -> PyTree:
            if not jax.tree.leaves(critics):
                return critics
            return tuple([_layer(first, center, radius), *rest] for first, *rest in critics)

        params = params and params._replace(critics=rescaled(params.critics))
        if is_params:
            return params
        # A user's own optimizer has another kind of state, which is left as it is.
        if type(optimiser) is tuple and isinstance(getattr(optimiser[0], "mu", None), np.ndarray):
            optimiser = (_moments(optimiser[0], critics, center, radius), *optimiser[1:])
        return node._replace(params=params, target_critics=rescaled(targets), optimiser=optimiser)

    return jax.tree.map(lambda x: converted(x) if is_sac(x) else x, tree, is_leaf=is_sac)


def _layer(layer: PyTree, center: np.ndarray, radius: np.ndarray) -> PyTree:
    """With `action = center + radius * unit`, these weights give the same outputs from `unit`."""
    weights, bias = (np.array(x) for x in layer)
    action_weights = weights[..., -len(center) :, :]
    bias += (center * action_weights).sum(-2)
    action_weights *= radius
    return layer._make((weights, bias))


def _moments(adam: PyTree, critics: PyTree, center: np.ndarray, radius: np.ndarray) -> PyTree:
    """A weight's gradient becomes `(its gradient - center * its bias's gradient) / radius`."""
    mu, nu = adam.mu.copy(), adam.nu.copy()
    seeds = mu.shape[:-1]
    # The moments are flat: the actor's, each critic's, and one for the temperature.
    size = sum(x.size for x in jax.tree.leaves(critics[0])) // mu[..., 0].size
    inputs, width = critics[0][0].weights.shape[-2:]
    for start in (-1 - 2 * size, -1 - size):
        rows = slice(start + (inputs - len(center)) * width, start + inputs * width)
        biases = slice(rows.stop, rows.stop + width)
        mean, rms = (x[..., rows].reshape(*seeds, -1, width) for x in (mu, np.sqrt(nu)))
        bias_mean, bias_rms = mu[..., None, biases], np.sqrt(nu[..., None, biases])
        mu[..., rows] = ((mean - center * bias_mean) / radius).reshape(*seeds, -1)
        # Adam keeps no covariances, so the triangle inequality only brackets the new value. It is
        # exact for a center of 0. Otherwise the bias, whose input is 1, is the nearest guide.
        shift = abs(center) * bias_rms
        rms = np.clip(bias_rms, abs(rms - shift) / radius, (rms + shift) / radius)
        nu[..., rows] = (rms**2).reshape(*seeds, -1)
    return adam._replace(mu=mu, nu=nu)
