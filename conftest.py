"""Settings for every test and doctest."""

import jax
import jax.numpy as jnp
import pytest

import policysample as ps

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, ps=ps)
