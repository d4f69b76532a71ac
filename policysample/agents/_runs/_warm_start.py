"""Start a run from another's parameters, so that its first policy is the other's last."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from policysample._core.types import PyTree
from policysample.agents import base, checkpoint, descent, networks, normalization
from policysample.agents._runs import _experiment, _folder, _probes, _settings
from policysample.agents._runs._errors import RunError, bad_input
from policysample.agents._runs._experiment import Experiment
from policysample.agents.policy import for_actions

_MISFIT = "`init_from` does not fit this run"


class Source:
    """The run that `init_from` names."""

    def __init__(self, folder: str) -> None:
        self._path = _folder.path_of(folder)
        saved = _folder.describe(self._path)
        self._settings, self._probes = saved.settings, saved.probes

    @bad_input()
    def plan(self, request: Mapping[str, Any]) -> Experiment:
        """The new run. Unless they are set, it takes the settings that go with the parameters."""
        source, config_type = self._settings, _settings.find(request["agent"]).Config
        stored = source.config | {name: x[0] for name, x in source.sweep.items() if len(x) == 1}
        shared = stored.keys() & _experiment.field_defaults(config_type).keys()
        kept = {name: stored[name] for name in shared & {*config_type.warm_start_fields}}
        experiment = _experiment.plan(request, source=dataclasses.replace(source, config=kept))
        settings = experiment.settings
        if source.shape and source.shape != settings.shape:
            raise RunError(
                f"{_MISFIT}: {str(self._path)!r} has {len(source.members)} seeds and swept values; "
                "it needs 1, or this run's"
            )
        unset = shared - {*kept, *request, *_experiment.field_defaults(base.Config)}
        changed = {name for name in unset if stored[name] != settings.config[name]}
        more = {}
        if changed and "agent" in settings.own:
            more = {name: stored[name] for name in changed & _fields_read_by_act(experiment)}
        # Other bounds may have another default head, with as many outputs.
        if settings.default_head and (head := self._head(experiment)) != settings.default_head:
            with contextlib.suppress(KeyError, ValueError):  # Then `params` refuses the run.
                for_actions(experiment.env.action_spec, _settings.HEADS[head])
                more["head"] = head
        source = dataclasses.replace(source, config=kept | more)
        return _experiment.plan(request, source=source) if more else experiment

    def params(self, experiment: Experiment, like_state: PyTree) -> PyTree:
        """Each member's parameters: those of the source's same member, or of its only one."""
        path, members = self._path, len(self._settings.members)
        like = like_state if members > 1 else experiment.one_member(like_state)
        try:
            params = _folder.load_params(path, experiment, like, like.params)
        except checkpoint.CheckpointError as error:
            raise RunError(f"{_MISFIT}: {error}") from None
        held, needed = len(checkpoint.arrays(path, "state/params/")), jax.tree.leaves(like.params)
        if held > len(needed) or len(jax.tree.leaves(params)) < len(needed):
            raise RunError(
                f"{_MISFIT}: {str(path)!r} holds {held} arrays of parameters and statistics, where "
                f"{len(needed)} are needed; keep its networks and its normalization"
            )
        source = self._settings
        for name in (x for x in (*_settings.NETWORK_FIELDS, "head") if x in experiment.fields):
            is_shared = name in source.config or source.agent in base.BUILT_IN
            if is_shared and not self._gives_same_outputs(name, experiment, like_state):
                raise RunError(
                    f"{_MISFIT}: on the same weights, this {name} gives other outputs than that "
                    f"run's, {source.config.get(name) or 'the default'}; leave `{name}` out, "
                    "or give that run's"
                )
        return jax.tree.map(lambda x, y: np.broadcast_to(x, y.shape), params, like_state.params)

    def _gives_same_outputs(self, name: str, experiment: Experiment, like_state: PyTree) -> bool:
        def probe(code: object) -> _probes.Probe:
            return _probes.probe(name, experiment.with_values(**{name: code}), like_state)

        source, fields = self._settings, experiment.fields
        network = fields.get("network")
        network = _default_network(experiment.agent.Config, fields) if network is None else network
        now = network if name != "head" and fields[name] is None else fields[name]
        if name in source.own:
            if name not in self._probes:  # Before format 3, own code is known by name.
                return source.config[name] == experiment.settings.config[name]
            return _probes.agree(name, self._probes[name], probe(now))
        before = _settings.from_file(name, source.config.get(name), now).value
        if before is None and name == "head":
            if (head := self._head(experiment)) != _settings.default_head(experiment.env):
                if head not in _settings.HEADS:  # A `Composite`.
                    return head == repr(now)
                before = _settings.HEADS[head]
        elif before is None:
            agent = (
                _settings.find(source.agent) if source.agent in base.BUILT_IN else experiment.agent
            )
            before = _default_network(agent.Config, source.config) if name == "network" else network
        return before == now or _probes.agree(name, probe(before), probe(now))

    def _head(self, experiment: Experiment) -> str:
        """The name of the source's default head, which older runs do not store."""
        source, env = self._settings, experiment.env
        if source.default_head is None and source.env != experiment.settings.env:
            with contextlib.suppress(RunError, ModuleNotFoundError):
                env = _settings.from_file("env", source.env).value
        return source.default_head or _settings.default_head(env)


def set_fields(
    config_type: type[base.Config], config: Mapping[str, Any], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """The caller's fields, less those that are left to the source.

    Left are a None, and in a whole `config` a default.
    """
    defaults, inherited = _experiment.field_defaults(config_type), {*config_type.warm_start_fields}
    # A preset, which a whole `config` turns off, would take the place of these.
    presets = {name for preset in config_type.env_presets.values() for name in preset} - inherited
    always_set = {"reward_scale", *settings, *presets, *_experiment.field_defaults(base.Config)}

    def is_unset(name: str, x: object) -> bool:
        default = defaults.get(name)
        is_default = x is default or (isinstance(x, int | float | str | tuple) and x == default)
        return (is_default and name not in always_set) or (x is None and name in inherited)

    return {name: x for name, x in {**config, **settings}.items() if not is_unset(name, x)}


def with_params(state: PyTree, params: PyTree, members: int) -> PyTree:
    """`state` with new parameters, also wherever `init` put a copy of them or of a part."""
    before = jax.device_get(state.params)
    wholes = [(before, params), (descent.trainable(before), descent.trainable(params))]
    parts = [x for old, new in wholes for x in zip(_parts(old), _parts(new), strict=True)]
    # A number or an array of ones may equal a parameter by chance.
    parts = [(x, y) for x, y in parts if not isinstance(x, np.ndarray) or _varies(x, members)]
    originals = [(_layout(old), old, new) for old, new in (*wholes, *parts)]

    def replaced(node: PyTree, may_be_moments: bool) -> PyTree:
        if not (leaves := jax.tree.leaves(node)):
            return node
        layout = _layout(node)
        alike = [(old, new) for other, old, new in originals if other == layout]
        for old, new in alike:
            pairs = [*zip(map(np.asarray, leaves), jax.tree.leaves(old), strict=True)]
            is_equal = all(x.tobytes() == y.tobytes() for x, y in pairs)
            # An optimizer's moments start at zero, as a bias or a table of values does.
            if is_equal and (not may_be_moments or any(x.any() for x, _ in pairs)):
                return jax.device_put(new, jax.tree.map(lambda x: x.sharding, node))
        if isinstance(node, jax.Array):
            return node
        may_be_moments |= bool(alike) or type(node).__module__.startswith("optax")
        structure: Any
        children, structure = jax.tree.flatten(node, is_leaf=lambda x: x is not node)
        return structure.unflatten([replaced(child, may_be_moments) for child in children])

    return replaced(state, False)


def _default_network(config_type: type, fields: Mapping[str, Any]) -> networks.Mlp:
    return _settings.from_file("network", _settings.default_mlp(config_type, fields)).value


def _fields_read_by_act(experiment: Experiment) -> set[str]:
    """The fields of an own agent's config that its greedy `act` reads."""
    names, config = set(), experiment.config

    def record(self: object, name: str) -> object:
        names.add(name)
        return object.__getattribute__(self, name)

    # Hashing it, as `jit` does, must not read every field.
    members = {"__getattribute__": record, "__eq__": object.__eq__, "__hash__": object.__hash__}
    spied, spy = copy.copy(experiment), copy.copy(config)
    object.__setattr__(spy, "__class__", type("Config", (type(config),), members))
    vars(spied)["config"] = spy
    like = jax.eval_shape(lambda: experiment.agent.init(jax.random.key(0), experiment.env, config))
    jax.eval_shape(lambda params: spied.first_action(None, params), like.params)
    return names


def _parts(tree: PyTree) -> Iterator[PyTree]:
    """Every subtree, but for what is inside running statistics."""
    if not isinstance(tree, np.ndarray | normalization.Statistics):
        for child in jax.tree.leaves(tree, is_leaf=lambda x: x is not tree):
            yield child
            yield from _parts(child)


def _layout(tree: PyTree) -> tuple[object, ...]:
    return [(x.shape, x.dtype) for x in jax.tree.leaves(tree)], jax.tree.structure(tree)


def _varies(x: np.ndarray, members: int) -> bool:
    rows = x.reshape(members, x.size // members)
    return bool((rows != rows[:, :1]).any())
