"""The built-in networks, users' own, and observations that are pytrees."""

import dataclasses
import functools
import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy.special import expit

import policysample as ps
from policysample.agents import checkpoint, ppo, sac
from policysample.agents.networks import Conv, Gru, Mlp, from_equinox, from_flax
from tests.agents import tasks, test_ppo, test_sac
from tests.heads.laplace import laplace
from tests.support import assert_close, assert_trees_close, normals, quick_jit, raises

KEY = ps.random.stream(0)


def random_params(network, obs, outputs):
    """Unlike those of `init`, the biases are not zero."""
    shapes = jax.eval_shape(lambda: network.init(KEY, obs, outputs))
    return jax.tree.map(lambda x: 0.3 * normals(*x.shape, seed=x.size), shapes)


def test_an_mlp_joins_leaves_of_any_dtype():
    obs = {"a": np.uint8([[[200], [3]]]), "b": (np.array([True]), np.float16([[0.5]]))}
    (layer,) = params = random_params(Mlp(()), obs, 2)
    expected = np.array([[200, 3, 1, 0.5]]) @ layer.weights + layer.bias
    assert_close(quick_jit(Mlp(()).apply)(params, obs), expected, 1e-5)


def test_conv_agrees_with_xlas_convolution():
    conv = Conv([[3, 4, 2], [2, 3, 1]], (), "tanh")
    pixels = np.random.default_rng(0).integers(0, 256, (2, 7, 11, 2), np.uint8)
    params = random_params(conv, (pixels, speed := normals(2, 3)), 2)
    assert params.convolutions[0][1].weights.shape == (2, 3, 3, 2)  # Cut to the two rows left.

    def plain(params, obs):
        x = obs[0] / 255
        for (weights, bias), stride in zip(params.convolutions[0], (2, 1), strict=True):
            layout = ("NHWC", "HWIO", "NHWC")
            x = lax.conv_general_dilated(x, weights, (stride,) * 2, "VALID", None, None, layout)
            x = jnp.tanh(x + bias[None, None, None])
        weights, bias = params.dense[0]
        return jnp.hstack([x.reshape(2, -1), obs[1]]) @ weights + bias[None]

    actual = quick_jit(lambda *args: (conv.apply(*args), plain(*args)))(params, (pixels, speed))
    assert_close(*actual, 1e-5)


@pytest.mark.parametrize(("image", "features"), [((10, 10, 4), 8 * 8 * 16), ((84, 84), 7 * 7 * 64)])
def test_convs_defaults_suit_the_image(image, features):
    obs = np.zeros((1, *image), np.uint8)
    params = jax.eval_shape(lambda: Conv().init(KEY, obs, 3))
    assert params.dense[0].weights.shape == (features, 64)
    assert jax.eval_shape(Conv().apply, params, obs).shape == (1, 3)


def test_conv_never_guesses_that_a_stack_of_frames_is_a_thin_image():
    stack, first, last = normals(2, 4, 9, 10), Conv(channels_first=True), Conv()
    with raises(ValueError, "[4, 9, 10]", "Conv(channels_first=True)", "network.channels_first="):
        last.init(KEY, {"frames": stack}, 3)
    params = random_params(first, stack, 3)
    both = quick_jit(
        lambda: (first.apply(params, stack), last.apply(params, stack.transpose(0, 2, 3, 1)))
    )
    assert_close(*both())
    thin = random_params(Conv(channels_first=False), stack, 3)
    assert [x.convolutions[0][0].weights.shape[2] for x in (params, thin)] == [4, 10]
    assert random_params(last, stack[:, :, :8], 3).convolutions[0][0].weights.shape[2] == 10


def test_a_gru_is_the_plain_formula_and_unrolls_as_a_loop_of_steps():
    gru, obs, first = Gru(4, ()), normals(5, 3, 2), normals(3, 4)
    params, ended = random_params(gru, obs[0], 2), normals(5, 3, seed=1) > 0.5
    assert ended[:-1].any()

    def loop(params, obs, carry, ended):
        def step(carry, now):
            outputs, carry = gru.apply(params, now[0], carry)
            return jnp.where(now[1][:, None], 0, carry), outputs

        return lax.scan(step, carry, (obs, ended))[1]

    def with_gradients(f):
        outputs, vjp = jax.vjp(lambda *args: f(*args, ended), params, obs, first)
        return outputs, vjp(normals(5, 3, 2, seed=2))

    def as_on_a_gpu(*args):
        with ps.implementation("portable"):
            return gru.unroll(*args)

    assert "custom_vjp" in str(jax.make_jaxpr(as_on_a_gpu)(params, obs, first, ended))
    ways = gru.unroll, as_on_a_gpu, loop
    actual, on_a_gpu, expected = quick_jit(lambda: [*map(with_gradients, ways)])()
    assert_trees_close([actual, on_a_gpu], [expected] * 2, 1e-5)
    x = np.split(np.float64(obs[0]) @ params.inputs[0].weights + params.inputs[0].bias, 3, 1)
    h = np.split(np.float64(first) @ params.recurrent, 3, 1)
    reset, update = expit(x[0] + h[0]), expit(x[1] + h[1])
    state = (1 - update) * np.tanh(x[2] + reset * h[2]) + update * first
    assert_close(actual[0][0], state @ params.output[0].weights + params.output[0].bias, 1e-5)


@dataclasses.dataclass(frozen=True)
class Reading:
    """A network that sees one leaf."""

    leaf: str
    inner: object

    def init(self, key, obs, outputs):
        return self.inner.init(key, obs[self.leaf], outputs)

    def apply(self, params, obs):
        return self.inner.apply(params, obs[self.leaf])


def pixels(sign):
    image = jnp.zeros((4, 4, 1), jnp.uint8).at[jnp.where(sign[0] > 0, 0, 3)].set(255)
    return {"image": image, "secret": sign > 0}


def flax_mlp(outputs):
    return nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(outputs)])


def equinox_mlp(key, obs, outputs):
    return eqx.nn.MLP(obs.size, outputs, 16, 1, key=key)


@pytest.mark.slow
def test_flax_and_equinox_networks_train_with_a_users_head_over_a_dict(tmp_path):
    class TwoDials(tasks.Bandit):
        @property
        def action_spec(self):
            return {"a": ps.envs.Discrete(3), "b": ps.envs.Discrete(2)}

        def reward(self, sign, action):
            return (action["a"] == 2) & (action["b"] == (sign > 0))

    head = tasks.Custom(ps.Composite({"a": ps.categorical, "b": ps.categorical}))
    networks = {"network": from_flax(flax_mlp), "critic_network": from_equinox(equinox_mlp)}
    config = dataclasses.replace(test_ppo.SMALL, **networks, **tasks.RAW, head=head)
    state, metrics = test_ppo.train(KEY, TwoDials(), config)
    assert metrics.episode_return[0] < 0.7 < 0.9 < metrics.episode_return[-1]
    assert metrics.value_loss[-1] < 0.02 < metrics.value_loss[0]
    checkpoint.save(tmp_path / "state", state)
    like = jax.eval_shape(lambda: ppo.init(KEY, TwoDials(), config))
    assert_trees_close(checkpoint.load(tmp_path / "state", like), state, 0)


@pytest.mark.slow
def test_sac_learns_from_pixels_with_the_manuals_head_and_a_critic_that_sees_more():
    conv, env = Conv(((4, 3, 1),), (32,)), tasks.Seen(tasks.Unbounded(), pixels)
    networks = {"network": Reading("image", conv), "critic_network": conv}
    config = dataclasses.replace(test_sac.SMALL, **networks, head=laplace)

    def run(key):
        state, metrics = sac.train(key, env, config)
        return state.buffer.obs, metrics, sac.evaluate(key, state, env, config)

    stored, metrics, returns = quick_jit(run)(KEY)
    assert np.isfinite(metrics).all()
    assert (stored["image"].dtype, stored["secret"].dtype) == (np.uint8, bool)
    assert returns.min() > 0.9


def test_a_rollout_keeps_its_dtypes_and_each_network_reads_its_own_leaves():
    networks = {"network": Reading("image", Conv()), "critic_network": Reading("secret", Mlp())}
    task = tasks.Seen(tasks.MaskedChoice(), pixels), ppo.Config(**networks, normalize_obs=True)
    state = jax.eval_shape(lambda: ppo.init(KEY, *task))
    batch = jax.eval_shape(lambda state: ppo.collect(KEY, state, *task)[1], state)
    assert (batch.obs["image"].dtype, batch.obs["secret"].dtype) == (np.uint8, bool)
    assert state.params.actor.obs_statistics["secret"] is None
    assert state.params.critic[0].weights.shape == (1, 64)


def test_wrapped_modules_may_be_recurrent():
    class Lstm(nn.Module):
        outputs: int

        @nn.compact
        def __call__(self, obs, carry):
            carry, features = nn.LSTMCell(3)(carry, obs)
            return nn.Dense(self.outputs)(features), carry

    class Summing(eqx.Module):
        linear: eqx.nn.Linear

        def __call__(self, obs, carry):
            return self.linear(carry + obs), carry + obs

    config = ppo.Config(
        network=from_flax(Lstm, initial_carry=lambda n: (jnp.zeros((n, 3)),) * 2),
        critic_network=from_equinox(
            lambda key, obs, outputs: Summing(eqx.nn.Linear(obs.size, outputs, key=key)),
            initial_carry=lambda n: jnp.zeros((n, 4)),
        ),
    )
    state, _ = jax.eval_shape(lambda: ppo.train(KEY, ps.envs.CartPole(), config))
    assert jax.tree.map(np.shape, state.envs.carry) == (((32, 3), (32, 3)), (32, 4))


def flax_dropout(outputs):
    return nn.Sequential([nn.Dropout(0.1, deterministic=False), nn.Dense(outputs)])


def equinox_dropout(key, obs, outputs):
    return eqx.nn.Sequential([eqx.nn.Dropout(0.1), equinox_mlp(key, obs, outputs)])


def equinox_batch_norm(key, obs, outputs):
    return eqx.nn.Sequential([eqx.nn.BatchNorm(3, "i", mode="ema"), equinox_mlp(key, obs, outputs)])


class Squeezed(Mlp):
    def apply(self, params, obs):
        return super().apply(params, obs)[:, 0]


class Forgetful(Gru):
    def apply(self, params, obs, carry):
        return super().apply(params, obs, carry)[0]


class Unbatched(Gru):
    def initial_carry(self, batch_size):
        return jnp.zeros(self.size)


class Counting(Mlp):
    def init(self, key, obs, outputs):
        return {"calls": jnp.int32(0)}


class Unhashable(Mlp):
    __hash__ = None


@pytest.mark.parametrize(
    ("agent", "changes", "error", "message"),
    [
        (ppo, {"critic_network": Squeezed()}, ValueError, "the critic's network must return"),
        (sac, {"network": Squeezed()}, ValueError, "[B, outputs] = (1, 2), got (1,)"),
        (ppo, {"network": from_flax(nn.Dense(5))}, ValueError, "= (32, 2), got (32, 5)"),
        (ppo, {"network": Forgetful()}, ValueError, "must return (outputs, carry)"),
        (ppo, {"network": Unbatched()}, ValueError, "arrays [32, ...] from initial_carry(32)"),
        (ppo, {"network": Counting()}, TypeError, "got int32 at params['calls']"),
        (ppo, {"network": Unhashable()}, TypeError, "network must be hashable"),
        (ppo, {"network": Conv()}, ValueError, "obs must hold an image"),
        (ppo, {"network": Mlp}, TypeError, "must be an object with init and apply"),
        (ppo, {"network": nn.Dense(2)}, TypeError, "wrap it with networks.from_flax"),
        (ppo, {"network": from_flax(lambda _: nn.BatchNorm(False))}, ValueError, "batch_stats"),
        (ppo, {"network": from_flax(flax_dropout)}, ValueError, "dropout and batch statistics"),
        (ppo, {"network": from_equinox(equinox_dropout)}, ValueError, "the module has a Dropout"),
        (
            ppo,
            {"network": from_equinox(equinox_batch_norm)},
            ValueError,
            "batch statistics are not",
        ),
        (ppo, {"network": Gru(), "num_envs": 4}, ValueError, "must divide num_envs = 4"),
        (sac, {"network": Gru()}, ValueError, "sac.Config: network is recurrent"),
        (sac, {"critic_network": Gru()}, ValueError, "critic_network is recurrent"),
    ],
)
def test_a_bad_network_is_refused_before_compilation(agent, changes, error, message):
    with raises(error, message):
        jax.eval_shape(lambda: agent.init(KEY, ps.envs.Pendulum(), agent.Config(**changes)))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (functools.partial(Mlp, 64), TypeError, "networks.Mlp: hidden_sizes must be a tuple"),
        (functools.partial(Mlp, activation="softmax"), ValueError, "one of tanh, relu"),
        (functools.partial(Conv, (16, 3, 1)), TypeError, "(channels, kernel size, stride)"),
        (functools.partial(Conv, ((16, 3, 0),)), ValueError, "convolutions must lie in [1,"),
        (functools.partial(Gru, 0), ValueError, "networks.Gru: size must lie in [1,"),
        (functools.partial(from_equinox, eqx.nn.Identity()), TypeError, "(key, obs, outputs)"),
        (functools.partial(from_flax, "mlp"), TypeError, "must be a module or make one"),
    ],
)
def test_bad_arguments_of_a_network(make, error, message):
    with raises(error, message):
        make()


@pytest.mark.parametrize(
    ("network", "old_name"),
    [(Mlp(), b"_mlp\nLayer"), (Conv(), b"_conv\nParams"), (Gru(), b"_gru\nParams")],
    ids=["mlp", "conv", "gru"],
)
def test_a_pickle_of_0_3_0_finds_the_class_of_its_parameters(network, old_name):
    params = jax.eval_shape(lambda: network.init(KEY, jnp.zeros((1, 8, 8, 1)), 2))
    node = params[0] if isinstance(params, list) else params
    assert pickle.loads(b"cpolicysample.agents.networks." + old_name + b"\n.") is type(node)
