"""The ring buffer against a plain list of episodes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import stats

import policysample as ps
from policysample import replay
from policysample.replay._buffer import period
from tests.support import SIGNIFICANCE, assert_close, assert_equal, quick_jit, raises

KEY, ENVS, LENGTH, GAMMA = ps.random.stream(0), 3, 20, 0.5


def experience(seed, steps, ends, cuts):
    """Every observation is another number, and an action is its step's number."""
    rng, number = np.random.default_rng(seed), np.arange(steps * ENVS).reshape(steps, ENVS)
    terminated, truncated = rng.random((2, steps, ENVS)) < np.reshape([ends, cuts], (2, 1, 1))
    final_obs = np.where(terminated | truncated, -1.0 - number, number + ENVS)
    return {
        "obs": number.astype(np.float32),
        "action": number,
        "reward": rng.standard_normal((steps, ENVS)),
        "terminated": terminated,
        "truncated": truncated,
        "final_obs": final_obs,
        "extras": 2 * number,
        "final_extras": 2 * final_obs.astype(int),
    }


def empty(length=LENGTH, **options):
    obs, numbers = np.zeros(ENVS), np.zeros(ENVS, int)
    return replay.init(obs=obs, action=numbers, capacity=length * ENVS, extras=numbers, **options)


def plain_transition(data, t, env, n_step, frames):
    steps = [{name: x[i, env] for name, x in data.items()} for i in range(len(data["obs"]))]
    first = t
    while first and not (steps[first - 1]["terminated"] or steps[first - 1]["truncated"]):
        first -= 1
    seen = [steps[first]["obs"]] * frames + [step["obs"] for step in steps[first : t + 1]]
    obs, reward, discount = seen[-frames:], 0, 1
    for step in steps[t : t + n_step]:
        reward += discount * step["reward"]
        discount *= 0 if step["terminated"] else GAMMA
        seen.append(seen[-1] if step["terminated"] else step["final_obs"])
        if step["terminated"] or step["truncated"]:
            break
    extras = 2 * obs[-1], 2 * seen[-1]
    return obs, t * ENVS + env, reward, discount, step["terminated"], seen[-frames:], *extras


@functools.partial(quick_jit, static_argnums=(1, 2))
def sample_after_each_step(data, n_step, frames):
    def step(buffer, fields):
        buffer = replay.add(buffer, **fields)
        window = {"n_step": n_step, "frames": frames}
        batch = replay.sample(KEY, buffer, 1200, gamma=GAMMA, **window)
        return buffer, (batch, replay.size(buffer, **window))

    return lax.scan(step, empty(), data)[1]


@pytest.mark.slow
@pytest.mark.parametrize(("n_step", "frames"), [(1, 1), (3, 4), (5, 2)])
@pytest.mark.parametrize(("ends", "cuts"), [(0, 0), (0.2, 0), (0.1, 0.1), (0.1, 0.5), (0, 1)])
def test_agrees_with_a_list(ends, cuts, n_step, frames):
    data = experience(n_step, 70, ends, cuts)
    batches, sizes = jax.device_get(sample_after_each_step(data, n_step, frames))
    plain = functools.cache(lambda i: plain_transition(data, *divmod(i, ENVS), n_step, frames))
    for added, size in enumerate(sizes, 1):
        batch = jax.tree.map(lambda x, added=added: x[added - 1], batches)
        oldest = added - LENGTH + frames - 1 if added > LENGTH else 0
        whole = max(added - n_step - oldest, 0) * ENVS
        cut_off = (data["truncated"] & ~data["terminated"])[max(added - LENGTH, 0) : added].sum(0)
        assert size == whole if cut_off.max() <= 3 else size <= whole
        half = min(added, LENGTH // 2) - n_step - (frames - 1) * (added > LENGTH // 2)
        assert size >= half * ENVS
        if size == 0:
            assert np.isnan([batch.reward, batch.discount, batch.obs[:, 0]]).all()
            continue
        numbers, places = np.unique(batch.action, return_index=True)
        assert_equal(numbers, np.arange(-size, 0) + (added - n_step) * ENVS)
        for found, expected in zip(batch, zip(*map(plain, numbers), strict=True), strict=True):
            assert_close(found[places], expected)
    assert sizes.any()


def filled(data):
    return lax.scan(lambda buffer, step: (replay.add(buffer, **step), None), empty(), data)[0]


def test_half_the_capacity_survives_when_every_step_is_truncated():
    def step(buffer, t):
        ending = {"terminated": jnp.zeros(1, bool), "truncated": jnp.ones(1, bool)}
        return replay.add(buffer, obs=t, action=t, reward=t, final_obs=-t, **ending), None

    @quick_jit
    def run(times):
        buffer = replay.init(obs=times[0], action=times[0], capacity=100_000)
        buffer = lax.scan(step, buffer, times)[0]
        return replay.size(buffer), replay.sample(KEY, buffer, 1000, gamma=GAMMA)

    size, batch = jax.device_get(run(np.arange(120_000, dtype=np.float32)[:, None]))
    assert size >= 50_000
    assert batch.action.min() < 70_000
    assert_equal(batch.obs, batch.action)
    assert_equal(batch.next_obs, -batch.action)


@pytest.mark.slow
def test_draws_are_uniform_and_ignore_the_batch_size():
    buffer = filled(experience(0, 50, 0.1, 0.05))
    many, few = (replay.sample(KEY, buffer, size, gamma=GAMMA) for size in (20_000, 5))
    assert stats.chisquare(np.unique(many.action, return_counts=True)[1]).pvalue > SIGNIFICANCE
    assert_equal(few.obs, many.obs[:5])


@pytest.mark.slow
def test_buffers_under_vmap_equal_a_loop():
    def run(data):
        return replay.sample(KEY, filled(data), 8, gamma=GAMMA, n_step=2, frames=2)

    runs = [experience(seed, 30, 0.1, 0.2) for seed in (0, 1)]
    together = quick_jit(jax.vmap(run))(jax.tree.map(lambda *x: np.stack(x), *runs))
    for found, expected in zip(together, quick_jit(run)(runs[1]), strict=True):
        assert_close(found[1], expected)


def test_frames_are_stored_once_and_added_in_place():
    frame = jnp.zeros((8, 84, 84), jnp.uint8)
    flags = jnp.zeros(8, bool)
    buffer = jax.eval_shape(lambda: replay.init(obs={"x": frame}, action=flags, capacity=8000))
    stored = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(buffer))
    assert stored <= 1.1 * 8000 * 84 * 84

    def step(buffer, obs, flags):
        fields = dict.fromkeys(("action", "terminated", "truncated"), flags)
        buffer = replay.add(buffer, obs=obs, final_obs=obs, reward=flags * 1.0, **fields)
        return buffer, replay.sample(KEY, buffer, 4, gamma=GAMMA, frames=4, n_step=3)

    compiled = jax.jit(step, donate_argnums=0).lower(buffer, {"x": frame}, flags).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < stored / 100


def test_an_interruption_copies_no_ring():
    x = np.zeros(8, np.float32)
    buffer = jax.eval_shape(lambda: replay.init(obs=x, action=x, capacity=80_000))
    compiled = jax.jit(replay.interrupt, donate_argnums=0).lower(buffer).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 80_000


def test_sampling_too_early_is_named_under_checked():
    with raises(ps.CheckError, "replay.sample", "no whole window yet"):
        ps.checked(replay.sample)(KEY, empty(), 4, gamma=GAMMA)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"reward": np.zeros((3, 1))}, ValueError, "reward must have shape (3,), got (3, 1)"),
        ({"action": np.full(3, 0.5)}, TypeError, "action must fit dtype int32, got float32"),
        ({"final_obs": {"x": 1}}, TypeError, "final_obs must be a rectangular array"),
        ({"final_extras": None}, ValueError, "needs both extras and final_extras"),
        ({"extras": np.zeros(2, int)}, ValueError, "extras must have shape (3,), got (2,)"),
        ({"truncated": False}, ValueError, "truncated must have shape (3,)"),
    ],
)
def test_a_step_must_fit(changes, error, message):
    step = {name: x[0] for name, x in experience(0, 1, 0, 0).items()}
    with raises(error, message):
        replay.add(empty(), **{**step, **changes})


def test_sizes_must_fit():
    with raises(ValueError, "two steps of each of the 3 environments"):
        empty(1)
    with raises(ValueError, "one leading axis of environments"):
        replay.init(obs=np.zeros(4), action=0, capacity=100)
    with raises(ValueError, "n_step + frames must be at most the 20 steps"):
        replay.sample(KEY, empty(), 4, gamma=GAMMA, n_step=17, frames=4)
    with raises(ValueError, "length must be below the 20 steps"):
        replay.sample_sequences(KEY, empty(), 4, 20)
    with raises(ValueError, "no room for extras"):
        step = {name: x[0] for name, x in experience(0, 1, 0, 0).items()}
        replay.add(empty()._replace(extras=None), **step)


@quick_jit
def sequences_after_each_step(data, added):
    """From a buffer whose steps are numbered from `added`."""

    def step(buffer, fields):
        buffer = replay.add(buffer, **fields)
        return buffer, (replay.sample_sequences(KEY, buffer, 600, 5), replay.size(buffer, n_step=5))

    return lax.scan(step, empty()._replace(added=added), data)[1]


@pytest.mark.parametrize(("ends", "cuts"), [(0, 0), (0.2, 0.1), (0.1, 0.5), (0, 1)])
def test_sequences_agree_with_a_list(ends, cuts):
    data = experience(1, 70, ends, cuts)
    found, sizes = jax.device_get(sequences_after_each_step(data, np.int32(0)))
    next_obs = np.where(data["terminated"], data["obs"], data["final_obs"])
    truncated = data["truncated"] & ~data["terminated"]
    plain = data | {"truncated": truncated, "next_obs": next_obs, "next_extras": 2 * next_obs}
    assert not sizes[:5].any()
    assert np.isnan([found.obs[:5], found.reward[:5]]).all()
    for added in range(6, 71):
        firsts, size = found.action[added - 1, 0], sizes[added - 1]
        assert size >= (min(added, LENGTH // 2) - 5) * ENVS
        assert_equal(np.unique(firsts), np.arange(-size, 0) + (added - 5) * ENVS)
        for name, x in found._asdict().items():
            assert_close(x[added - 1], plain[name].ravel()[firsts + ENVS * np.arange(5)[:, None]])


@pytest.mark.parametrize("boundary", [2**30, 2**31 - period(jax.eval_shape(empty)), 2**31])
def test_a_buffer_is_right_after_any_number_of_steps(boundary):
    data = experience(0, 70, 0.1, 0.2)
    early, late = (sequences_after_each_step(data, np.int32(x)) for x in (0, boundary - 41))
    for found, expected in zip(jax.tree.leaves(late), jax.tree.leaves(early), strict=True):
        assert_equal(np.asarray(found)[LENGTH:], np.asarray(expected)[LENGTH:])


def with_extras(like, extras):
    no = np.zeros(2, bool)
    buffer = replay.init(obs=no, action=no, capacity=8, extras=like)
    step = dict.fromkeys(("obs", "final_obs", "action", "terminated", "truncated"), no)
    for _ in range(3):
        buffer = replay.add(buffer, **step, reward=[0, 0], extras=extras, final_extras=extras)
    return buffer


@pytest.mark.parametrize(
    ("dtype", "extras"),
    [
        (np.int64, np.int64([0, 2**40 + 5])),
        (np.int32, [0, -(2**31) - 1]),
        (np.int32, [jnp.int32(0), np.int64(2**40 + 5)]),
        (np.uint32, np.uint64([0, 2**32])),
        (np.float16, [0, 1e5]),
        (np.float16, np.int32([0, 100_000])),
        (np.float16, jnp.float32([0, -1e5])),
        (jnp.float8_e4m3fn, np.float32([0, 1000])),
        (np.float32, np.float64([0, 1e300])),
    ],
)
def test_a_number_beyond_the_stored_dtype_is_refused(dtype, extras):
    with raises(ValueError, "replay.add: extras holds a number beyond"):
        with_extras(np.zeros(2, dtype), extras)


def test_what_only_rounds_is_stored_and_a_traced_overflow_is_named():
    assert_equal(with_extras(np.zeros(2), np.int64([1, 2**40 + 5])).extras[0], [1, 2.0**40])
    half = functools.partial(with_extras, np.zeros(2, np.float16))
    assert_equal(half([-np.inf, 2049.0]).extras[0], [-np.inf, 2048])
    checked = ps.checked(quick_jit(half))
    assert_equal(checked(np.float32([np.nan, np.inf])).extras[0], [np.nan, np.inf])
    with raises(ps.CheckError, "replay.add: extras holds a number beyond float16", "in row 1"):
        checked(np.float32([0, 1e5]))
    step = {name: x[0] for name, x in experience(0, 1, 0, 0).items()}
    with raises(ValueError, "reward holds a number beyond float32"):
        replay.add(empty(), **step | {"reward": [0, 0, 1e300]})


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_keys_are_stored_as_keys(impl):
    keys = jax.random.split(jax.random.key(3, impl=impl))

    @quick_jit
    def sampled(keys):
        buffer = replay.interrupt(with_extras({"key": keys}, {"key": keys[jnp.ones(2, int)]}))
        return replay.sample(KEY, buffer, 3, gamma=1), replay.sample_sequences(KEY, buffer, 3, 2)

    for batch in sampled(keys):
        for extras in (batch.extras["key"], batch.next_extras["key"]):
            assert extras.shape == batch.reward.shape
            assert (extras == keys[1]).all()
    with raises(TypeError, "extras must fit dtype key<", "got float32"):
        with_extras(keys, np.zeros(2))


@quick_jit
def interrupted(data, added, time):
    """Steps, with the environments restarted before this one, and what is then in the buffer."""

    def step(buffer, now):
        return replay.add(replay.interrupt(buffer, now[0] == time), **now[1]), None

    buffer = lax.scan(step, empty()._replace(added=added), (jnp.arange(len(data["obs"])), data))[0]
    return replay.sample_sequences(KEY, buffer, 1000, 1)


@pytest.mark.parametrize(("ends", "cuts"), [(0, 0), (0.3, 0.1), (0.1, 0.5)])
@pytest.mark.parametrize(
    ("steps", "time", "added"),
    [
        (8, 0, 0),
        (8, 1, 0),
        (8, 2, 0),
        (8, 5, 0),
        (45, 41, 0),
        (45, 40, 2**31 - 41),
        (45, 41, 2**31 - 41),
    ],
)
def test_no_step_leads_across_an_interruption(ends, cuts, steps, time, added):
    data = experience(time, steps, ends, cuts)
    for name, unit in {"obs": 1, "final_obs": 1, "extras": 2, "final_extras": 2}.items():
        data[name][time:] += 1000 * unit
    batch = jax.tree.map(np.ravel, interrupted(data, np.int32(added), np.int32(time)))
    real = {name: x.ravel()[batch.action] for name, x in data.items()}
    for name in ("obs", "reward", "terminated", "extras"):
        assert_close(getattr(batch, name), real[name])
    assert_equal(batch.next_obs, np.where(real["terminated"], real["obs"], real["final_obs"]))
    assert_equal(batch.next_extras, 2 * batch.next_obs)
    is_open = ~(data["terminated"] | data["truncated"])[time - 1] | (time == 1)
    lost = data["action"][time - 1][is_open]
    assert {*data["action"][steps - 8 : -1].ravel()} - {*batch.action} <= {*lost}


@pytest.mark.parametrize("gamma", [0, 0.99, 1])
def test_a_long_window_is_traced_in_few_operations(gamma):
    def sampled(data):
        buffer = lax.scan(lambda b, step: (replay.add(b, **step), None), empty(400), data)[0]
        return replay.sample(KEY, buffer, 4, gamma=gamma, n_step=300)

    data = experience(0, 301, 0, 0)
    assert str(jax.make_jaxpr(sampled)(data)).count("pow") < 5
    batch = quick_jit(sampled)(data)
    expected = gamma ** np.arange(300) @ data["reward"][:300, batch.action]
    assert_close(batch.reward, expected, 1e-5)
    assert_close(batch.discount, [gamma**300] * 4)
