"""Playground's CartpoleBalance with random masses, which only the critic observes."""

import jax
from mujoco_playground import registry, wrapper

import policysample as ps


class WithMasses(wrapper.Wrapper):
    """Add the masses of this environment's own model to the observation."""

    def reset(self, rng):
        return self._observed(self.env.reset(rng))

    def step(self, state, action):
        return self._observed(self.env.step(state, action))

    def _observed(self, state):
        return state.replace(obs={"state": state.obs, "masses": self.mjx_model.body_mass})


def cartpole(low, high):
    """Each body's mass is multiplied by a factor from `low` to `high`."""

    def randomize(model, keys):
        def masses(key):
            factors = jax.random.uniform(key, (model.nbody,), minval=low, maxval=high)
            return model.body_mass * factors

        in_axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
        return model.tree_replace({"body_mass": jax.vmap(masses)(keys)}), in_axes

    task = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    return ps.envs.Playground(WithMasses(task), randomize=randomize)


def usual():
    return cartpole(0.7, 1.3)


def heavy():
    return cartpole(1.3, 1.6)
