"""The sweep against `jax.grad`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import policysample as ps
from policysample import tape
from policysample.agents import ppo, sac
from tests.agents.tasks import RAW
from tests.support import assert_close, assert_equal, assert_trees_close, normals, quick_jit, raises

KEY = ps.random.stream(0)


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-3 * g,))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda x, v: (jnp.round(x[0]), v[0]))


@jax.jit
def scanned(a, b):
    return lax.scan(lambda carry, x: (jnp.tanh(carry + x), carry * x), a[0], b)[1]


@jax.jit
def branched(a, b):
    return lax.cond(a.sum() > 0, jnp.multiply, lambda x, _: jnp.cos(x), a, b)


OPERATIONS = [
    jnp.add,
    jnp.multiply,
    jnp.maximum,
    scanned,
    branched,
    jax.jit(lambda a, b: jax.jit(jnp.subtract)(jnp.sin(a), b) * a),
    jax.checkpoint(lambda a, b: jnp.tanh(a * b)),
    lambda a, b: reversed_gradient(a) + b,
    lambda a, b: straight_through(a) * b,
    lambda a, b: a * lax.stop_gradient(b),
    lambda a, b: jnp.where(a > 0, a, ps.log_softmax(b)),
    lambda a, b: lax.sort((a, b))[1],
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_programs(seed):
    def program(a, tree):
        rng, values = np.random.default_rng(seed), [a, tree["b"], tree["c"]]
        for _ in range(12):
            first, second = rng.integers(len(values), size=2)
            values.append(OPERATIONS[rng.integers(len(OPERATIONS))](values[first], values[second]))
        return sum(values[-4:]).sum()

    a, b, c = normals(3, 3, seed=seed)
    args = a, {"b": b, "c": c}
    t = tape.record(program, *args)
    value, gradients = quick_jit(jax.value_and_grad(program, (0, 1)))(*args)
    assert_close(t.value, value, 1e-5)
    assert_trees_close(tape.partials(t), gradients, 1e-5)


def ppo_case():
    task = ps.envs.CartPole(), ppo.Config(num_envs=4, rollout_length=2, hidden_sizes=(8,), **RAW)
    state = ppo.init(KEY, *task)
    batch = ps.lazy.materialize(ps.lazy.of(ppo.collect(KEY, state, *task)[1], batch_axes=2))
    return state.params, batch


def sac_case():
    state = sac.init(
        KEY, ps.envs.Pendulum(), sac.Config(capacity=64, warmup_steps=32, hidden_sizes=(8,), **RAW)
    )
    return (
        state.params,
        KEY,
        state.target_critics,
        ps.replay.sample(KEY, state.buffer, 8, gamma=0.9),
    )


def filled_in(case):
    """Random arrays in the shapes of a case's, which would take seconds to compile."""
    rng = np.random.default_rng(0)

    def fill(x):
        is_float = np.issubdtype(x.dtype, np.floating)
        found = rng.uniform(-1, 1, x.shape) if is_float else rng.integers(2, size=x.shape)
        return found.astype(x.dtype)

    return jax.tree.map(fill, jax.eval_shape(case))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "env", "case"),
    [(ppo, ps.envs.CartPole(), ppo_case), (sac, ps.envs.Pendulum(), sac_case)],
)
def test_the_agents_losses(agent, env, case):
    config, args = agent.Config(**RAW), filled_in(case)
    if agent is ppo:
        args = args[0], args[1]._replace(raw_action=args[1].action)
    loss = functools.partial(agent.loss, policy=agent.make_policy(env, config), config=config)
    t = tape.record(loss, *args, has_aux=True)
    gradients, figures = quick_jit(jax.grad(loss, has_aux=True))(*args)
    assert_trees_close(tape.partials(t)[0], gradients, 1e-5)
    assert_trees_close(t.aux, figures, 1e-5)
    assert tape.first_nonfinite(t) is None


def two_results(x, y):
    return lax.scan(lambda c, _: ((jnp.sqrt(c[0]), 2 * c[1]), None), (x, y), length=2)[0]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x + jnp.sqrt(lax.stop_gradient(x)),
        lambda x: x + lax.stop_gradient(jnp.sqrt(x)),
        lambda x: x + jnp.floor(jnp.sqrt(x)),
        lambda x: x + jnp.sqrt(jnp.sign(x)),
        lambda x: (x + 1) ** jnp.float32(2) + jnp.float32(0) ** jnp.round(x + 2),
        lambda x: jax.jit(lambda x: (jnp.sqrt(x), 2 * x))(x)[1],
        lambda x: two_results(x, x)[1],
        lambda x: x * lax.while_loop(lambda y: y < 3, lambda y: y + 1, jnp.floor(x)),
        lambda x: lax.cond(x < 1, lambda _, y: y, lambda _, y: -y, jnp.sqrt(x), x),
    ],
)
def test_it_makes_no_nan_that_jax_does_not(f):
    (gradient,) = tape.partials(tape.record(f, 0.0))
    assert np.isfinite(gradient)
    assert gradient == quick_jit(jax.grad(f))(0.0)


@pytest.mark.slow
@pytest.mark.parametrize(("step", "count"), [(lambda x: -x, 10_000), (lambda x: (x + x) / 2, 1000)])
def test_long_chains_and_deep_sharing(step, count):
    t = tape.record(lambda x: functools.reduce(lambda x, _: step(x), range(count), x), 3.0)
    assert len(t.nodes) >= count
    assert (t.value, *tape.partials(t)) == (3, 1)
    assert len(repr(t).splitlines()) < 45


def test_nodes_hold_values_and_summed_sensitivities():
    def f(x):
        shared = jnp.exp(x)
        return shared * shared + shared

    first = tape.record(f, 0.0).nodes[0]
    assert (first.op, first.value, first.sensitivity) == ("exp", 1, 3)
    assert (first.file, first.source) == (__file__, "shared = jnp.exp(x)")


def test_nodes_name_the_library_function_that_was_called():
    t = tape.record(lambda x: ps.log_softmax(x)[0], np.zeros(2, np.float32))
    assert t.nodes[0].call == "log_softmax"


def test_integers_keys_and_static_values_get_no_gradient():
    def f(params, key, index, mode):
        noise = jax.random.normal(key, (params["size"],))
        return (params["w"] * noise)[index].sum() if mode == "sum" else None

    params, key = {"w": np.ones(3), "idle": 1.0, "size": 3}, jax.random.key(0)
    t = tape.record(f, params, key, jnp.array([1]), "sum")
    gradients, *others = tape.partials(t)
    assert (gradients["idle"], gradients["size"], others) == (0, None, [None] * 3)
    assert_equal(gradients["w"] != 0, [False, True, False])
    assert list(tape.partial_map(t)) == ["[0]['w']"]
    assert tape.partials(tape.record(jnp.multiply, 2.0, 3.0, argnums=1)) == (None, 2)


def test_by_term_against_closed_forms():
    def terms(params, scale):
        return {
            "pull": params["a"][0] @ jnp.array([3.0, 4.0]),
            "push": -params["a"][0][0] + params["b"] * scale,
        }

    found = tape.by_term(terms, {"a": [jnp.ones(2), 1.0], "b": 1.0}, 7.0, argnums=0)
    assert found.values == {"pull": 7, "push": 6}
    assert found.norms == {"[0]['a']": {"pull": 5, "push": 1}, "[0]['b']": {"pull": 0, "push": 7}}
    assert_close(found.cosines["[0]['a']"]["push", "pull"], -0.6)
    assert np.isnan(found.cosines["[0]['b']"]["pull", "push"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tape.record(jnp.sin, np.ones(1)), "scalar, got float32[1]"),
        (lambda: tape.record(jnp.argmax, np.ones(2)), "scalar, got int32[]"),
        (lambda: tape.record(lambda x: (x, x), 1.0), "has_aux=True"),
        (lambda: tape.by_term(jnp.sin, 1.0), "must return a dict"),
        (lambda: tape.by_term(lambda x: {"kl": x}, np.ones(2)), "the term 'kl' must be"),
        (lambda: jax.jit(lambda x: tape.record(jnp.sin, x))(1.0), "outside jit"),
        (lambda: tape.partials(jnp.sin), "must come from tape.record"),
    ],
)
def test_errors_name_the_cause(call, message):
    with raises(TypeError, message):
        call()
