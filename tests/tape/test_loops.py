"""Faults planted inside control flow. Each is on the line that ends in "# here"."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import policysample as ps
from policysample import tape
from policysample.tape import _loops
from tests.support import assert_close, assert_trees_close, nan, normals, quick_jit

W = np.array([0.5, 0.75, 1.0], np.float32)
slow = pytest.mark.slow
pytestmark = pytest.mark.unoptimized


def ones(*zeros, shape=(8, 3)):
    xs = np.ones(shape, np.float32)
    for index in zeros:
        xs[index] = 0
    return xs


def ratio(x):
    return x / x  # here


def root(x):
    return jnp.sqrt(x)  # here


def scanned(f, w, xs, reverse=False):
    return lax.scan(lambda h, x: (f(w * x) + h, h), w, xs, reverse=reverse)[0].sum()


def reversed_scan(f, w, xs):
    return scanned(f, w, xs, reverse=True)


def stacked(f, w, xs):
    return lax.scan(lambda h, x: (f(w * x) + h,) * 2, W, xs)[1].sum()


def mapped(f, w, xs):
    return lax.map(f, xs * w[None]).sum()


def counted(f, w, xs):
    return lax.fori_loop(0, len(xs), lambda i, h: f(w * xs[i]) + h, w).sum()


def until(f, w, xs):
    def body(carry):
        return carry[0] + 1, f(w * xs[carry[0]]) + carry[1]

    return lax.while_loop(lambda carry: carry[0] < len(xs), body, (0, w))[1].sum()


def with_a_key(f, w, xs):
    def body(carry, inputs):
        key, count, h = carry
        return (jax.random.fold_in(key, count), count + 1, f(w * inputs[0]) + h), inputs[1]

    key = jax.random.key(0)
    return lax.scan(body, (key, 0, w), (xs, jax.random.split(key, len(xs))))[0][2].sum()


def jitted(f, w, xs):
    return jax.jit(lambda w: scanned(jax.checkpoint(f), w, xs))(w)


def branched(f, w, xs):
    return scanned(lambda x: lax.cond(x[0] > 0, f, jnp.log, x), w, xs)


def switched(f, w, xs):
    def choose(x):
        return lax.switch(jnp.int32(2 - x.min() * 4), [jnp.log, jnp.log, f], x)

    return scanned(choose, w, xs)


@functools.cache
def loss_of(loop, f):
    """Traced once, so that tests share its compiled loop."""
    return jax.jit(functools.partial(loop, f))


def fault_of(loss, *args):
    fault = tape.first_nonfinite(tape.record(loss, *args, argnums=0))
    assert fault.file == __file__
    assert fault.node.source.endswith("# here")
    return fault


@pytest.mark.parametrize(("f", "direction"), [(ratio, "forward"), (root, "backward")])
@pytest.mark.parametrize(
    "loop",
    [
        scanned,
        reversed_scan,
        until,
        branched,
        *(
            pytest.param(loop, marks=slow)
            for loop in (stacked, mapped, counted, with_a_key, jitted, switched)
        ),
    ],
)
def test_the_line_and_the_step(loop, f, direction):
    fault = fault_of(loss_of(loop, f), W, ones((6, 1)))
    assert (fault.direction, fault.step, fault.steps, fault.row) == (direction, 6, (6,), 1)
    assert "in step 6 of the" in str(fault)


@pytest.mark.slow
def test_a_gru_cell():
    def loss(p, xs):
        def cell(h, x):
            x = x / jnp.abs(x).sum(-1, keepdims=True)  # here
            update, reset = jax.nn.sigmoid(x @ p[0] + h @ p[1]), jax.nn.sigmoid(h @ p[2])
            h = (1 - update) * h + update * jnp.tanh(x @ p[3] + (reset * h) @ p[4])
            return h, h

        return lax.scan(cell, jnp.zeros((2, 3)), xs)[1].sum()

    t = tape.record(loss, list(normals(5, 3, 3)), ones((6, 1), shape=(8, 2, 3)), argnums=0)
    fault = tape.first_nonfinite(t)
    assert (fault.op, fault.step, fault.row, fault.node.source[-6:]) == ("div", 6, 1, "# here")
    assert np.isnan(fault.node.value[1]).all()
    assert t.nodes[fault.node.index].op == "scan"
    (marked,) = (line for line in t.text().splitlines() if line.startswith(">"))
    assert " scan " in marked


@pytest.mark.parametrize(("loop", "step"), [(scanned, 2), (reversed_scan, 6), (branched, 2)])
def test_of_two_faults_the_one_that_ran_first(loop, step):
    assert fault_of(loss_of(loop, ratio), W, ones((2, 1), (6, 1))).step == step


@slow
@pytest.mark.parametrize(("inner", "f"), [(scanned, ratio), (scanned, root), (until, root)])
def test_nested_loops_give_a_step_each(inner, f):
    def loss(w, xs):
        return lax.scan(lambda total, x: (total + inner(f, w, x), None), 0.0, xs)[0]

    fault = fault_of(loss, W, ones((2, 6, 1), shape=(4, 8, 3)))
    assert (fault.steps, fault.step, fault.row) == ((2, 6), 6, 1)
    assert repr(fault.node).index("step 6") < repr(fault.node).index("step 2")


@slow
@pytest.mark.parametrize("f", [ratio, root])
@pytest.mark.parametrize("loop", [scanned, branched])
def test_under_vmap_the_row_is_the_mapped_one(loop, f):
    def loss(w, xs):
        return jax.vmap(lambda x: loop(f, w, x), in_axes=2)(xs).sum()

    fault = fault_of(loss, W, ones((6, 1, 3), shape=(8, 3, 4)))
    assert (fault.step, fault.row) == (6, 3)


@slow
def test_rows_of_a_while_that_have_finished_are_left_alone():
    def count_down(x, limit):
        def body(carry):
            return carry[0] - 1, carry[1] + root(carry[0])

        return lax.while_loop(lambda carry: carry[0] > limit, body, (x, 0.0))[1]

    def loss(x, limits):
        return jax.vmap(count_down)(x, limits).sum()

    x = np.array([0.5, 4.5, 2.5], np.float32)
    t = tape.record(loss, x, 0 * x, argnums=0)
    assert tape.first_nonfinite(t) is None
    assert_close(tape.partials(t)[0], quick_jit(jax.jacfwd(loss))(x, 0 * x))
    fault = fault_of(loss, x, np.array([0, 0, -1], np.float32))
    assert (fault.step, fault.row) == (3, 2)


def test_only_the_chosen_branch_is_blamed():
    def loss(x, index):
        return lax.switch(index, [jnp.log, jnp.negative, root], x - W).sum()

    assert tape.first_nonfinite(tape.record(loss, W, np.int32(1))) is None
    fault = fault_of(loss, W, np.int32(2))
    assert (fault.op, fault.direction, fault.step, fault.steps) == ("sqrt", "backward", None, ())


@jax.jit
def episodes(w, xs, done):
    def body(h, inputs):
        return jnp.where(inputs[1], 0, h) + ratio(inputs[0]), None

    return (w * lax.scan(body, W, (xs, done))[0]).sum()


@pytest.mark.parametrize("length", [8, pytest.param(60, marks=slow)])
def test_a_nan_that_a_reset_clears_is_not_blamed(length):
    done = np.arange(length) == 4
    cleared = tape.record(episodes, W, ones((2, 1), shape=(length, 3)), done, argnums=0)
    assert tape.first_nonfinite(cleared) is None
    # The carry is NaN from step 2 on without a break.
    assert fault_of(episodes, W, ones((2, 1), (4, 1), shape=(length, 3)), done).step == 4


def restart_by_where(done, new, h):
    return jnp.where(done, new, h)


def restart_by_cond(done, new, h):
    return lax.cond(done, lambda: new, lambda: h)


@slow
@pytest.mark.parametrize("restart", [restart_by_where, restart_by_cond])
def test_a_long_loop_that_replaces_one_nan_with_another(restart):
    def loss(w, xs, done):
        return (
            w * lax.scan(lambda h, x: (restart(x[1], ratio(x[0]), h), None), W, (xs, done))[0]
        ).sum()

    done = np.isin(np.arange(60), [2, 30])
    assert fault_of(loss, W, ones(np.s_[2:, 1], shape=(60, 3)), done).step == 30


@slow
def test_a_padded_step_that_is_masked_after_the_loop():
    def loss(w, xs):
        ys = lax.scan(lambda h, x: (h, h * ratio(x)), w, xs)[1]
        return jnp.where(xs > 0, ys, 0).sum()

    fault = fault_of(loss, W, ones((6, 1)))
    assert (fault.direction, fault.step) == ("backward", 6)
    assert "leaves this value out" in fault.remedy


@jax.jit
def product(h, w, xs):
    def body(h, x):
        return h * w + x, None  # here

    return lax.scan(body, h, xs)[0].sum()


@pytest.mark.parametrize(("which", "index", "step"), [(0, (1,), 0), (1, (2,), 0), (2, (5, 1), 5)])
def test_a_bad_carry_constant_or_scanned_input_is_named_at_its_first_use(which, index, step):
    args = [W.copy(), W.copy(), ones()]
    args[which][index] = nan
    fault = fault_of(product, *args)
    assert (fault.argument, fault.index, fault.step) == (f"[{which}]", index, step)


@slow
def test_an_overflow_that_builds_up_step_by_step():
    w = np.float32([1, 1e12, 1])
    forward, backward = fault_of(product, W, w, ones()), fault_of(product, 0 * W, w, 0 * ones())
    assert (forward.direction, forward.op, forward.step, forward.row) == ("forward", "mul", 3, 1)
    assert (backward.direction, backward.op, backward.step) == ("backward", "mul", 4)
    assert "grows at every step" in backward.remedy

    # Each step's share of the gradient is finite, and the fourth from the end overflows their sum.
    def shares(w, xs):
        return lax.scan(lambda h, x: (h + w * x, None), W, xs)[0].sum()  # here

    summed = fault_of(shares, 0 * W, 1e38 * ones())
    assert (summed.op, summed.number, summed.step) == ("mul", np.inf, 4)


@slow
def test_a_last_carry_that_is_dropped_still_spoils_the_gradient():
    def loss(w, xs):
        return lax.scan(lambda h, x: (root(w * x), h), W, xs)[1].sum()

    assert np.isnan(quick_jit(jax.grad(loss))(W, ones((7, 1)))[1])
    assert fault_of(loss, W, ones((7, 1))).step == 7


@pytest.mark.parametrize("f", [ratio, root])
def test_a_loop_with_no_steps_passes_its_carry_on(f):
    def loss(w, xs):
        h = lax.scan(lambda h, x: (jnp.log(h * x), h), f(w), xs)[0]
        return lax.while_loop(lambda h: h[0] < 0, jnp.log, h).sum()

    assert fault_of(loss, W * np.float32([1, 0, 1]), ones(shape=(0, 3))).steps == ()


@slow
def test_a_loop_inside_one_of_our_functions_has_no_step():
    def loss(w, rewards):
        steps = {"next_values": 0 * rewards, "terminated": rewards < 0, "truncated": rewards < 0}
        return w[0] * ps.returns.discounted(rewards=rewards, gamma=1.0, **steps)[0]  # here

    fault = fault_of(loss, W, np.full(4, 2e38, np.float32))
    assert (fault.op, fault.node.call, fault.steps) == ("add", "discounted", ())


@pytest.mark.parametrize("loop", [scanned, pytest.param(branched, marks=slow)])
def test_a_while_is_differentiated_over_the_steps_that_ran(loop):
    def loss(w, xs):
        def halve(x):
            return lax.while_loop(lambda y: y[0] > 0.2, lambda y: y * w * x, x)

        return loop(halve, w, xs)

    xs = np.abs(normals(8, 3)) / 2
    found = tape.partials(tape.record(loss, W, xs))
    assert_trees_close(found, quick_jit(jax.jacfwd(loss, (0, 1)))(W, xs), 1e-5)


@pytest.fixture
def opened(monkeypatch):
    positions, open_step = [], _loops.Loop.open
    monkeypatch.setattr(_loops.Loop, "open", lambda *a: positions.append(a[1]) or open_step(*a))
    return positions


def swapping(w, xs):
    return sum(lax.scan(lambda h, x: ((h[1], h[0] + ratio(x)), None), (w, w), xs)[0]).sum()


def along_a_buffer(w, xs):
    def body(i, rows):
        return rows.at[i].set(rows[i - 1] + ratio(w * xs[i]))

    return lax.fori_loop(0, len(xs), body, jnp.zeros_like(xs))[-1].sum()


def late_root(h, xs):
    return lax.scan(lambda h, x: (root(h * x) + W, None), h, xs)[0].sum()


@pytest.mark.parametrize(
    ("loss", "zeros", "step"),
    [
        (loss_of(scanned, ratio), np.s_[6:, 1], 6),
        pytest.param(loss_of(until, ratio), (6, 1), 6, marks=slow),
        pytest.param(swapping, (6, 1), 6, marks=slow),
        pytest.param(along_a_buffer, (6, 1), 6, marks=slow),
        pytest.param(late_root, (490, 1), 490, marks=slow),
    ],
)
def test_few_steps_of_a_long_loop_are_opened(loss, zeros, step, opened):
    assert fault_of(loss, W, ones(zeros, shape=(500, 3))).step == step
    assert len(opened) < 8


@slow
def test_a_carry_with_a_row_for_each_step_is_not_kept_for_each_step(monkeypatch):
    def count_buffers(*args):
        counts.append(sum(x.shape == (300, 3) for x in jax.live_arrays()))
        return open_step(*args)

    counts, open_step = [], _loops.Loop.open
    monkeypatch.setattr(_loops.Loop, "open", count_buffers)
    monkeypatch.setattr(_loops, "_BYTES_PER_LEVEL", 0)
    assert fault_of(along_a_buffer, W, ones((6, 1), shape=(300, 3))).step == 6
    assert 0 < max(counts) < 100


@pytest.mark.parametrize("order", [range(999, -1, -1), range(1000)])
def test_states_are_computed_a_few_times_and_few_are_kept(order, monkeypatch):
    monkeypatch.setattr(_loops, "_BYTES_PER_LEVEL", 80)
    calls = []
    states = _loops.Checkpoints([np.int64(0)], lambda i, sums: calls.append(i) or [sums[0] + i])
    for i in order:
        assert states[i] == [i * (i - 1) // 2]
        assert len(states._kept) <= 30
    assert len(calls) < 3000


@slow
def test_steps_that_hand_a_nan_on_are_left_out_of_its_path():
    def loss(w, xs):
        return lax.scan(lambda h, x: (h + ratio(x), None), w, xs)[0].sum()

    steps = {node.step for node in fault_of(loss, W, ones((1, 1), shape=(12, 3))).path}
    assert steps == {1, 2, None}


def clip(x):
    return jnp.clip(x, -0.25, 0.25)  # here


def block_of(loss, *args, **options):
    block = tape.blocked(tape.record(loss, *args, argnums=0), **options)["[0]"]
    assert block.node is None or block.node.source.endswith("# here")
    return block


@pytest.mark.parametrize(
    "loop",
    [
        scanned,
        until,
        branched,
        *(pytest.param(f, marks=slow) for f in (mapped, with_a_key, jitted)),
    ],
)
def test_a_clip_in_a_body(loop):
    block = block_of(lambda w, xs: loop(lambda x: clip(w) * x, W, xs), W, ones())
    assert (block.cause, block.step, block.steps) == ("clip", 0, (0,))
    assert "in step 0 of the" in str(block)


def held(h, xs):
    def body(h, x):
        return jnp.minimum(h, x), None  # here

    return lax.scan(body, h, xs)[0].sum()


@pytest.mark.parametrize(("length", "step"), [(8, 6), pytest.param(500, 400, marks=slow)])
def test_a_clip_that_cuts_the_carry_at_one_step(length, step, opened):
    xs = 2 * ones(step, shape=(length, 3))
    block = block_of(held, W, xs)
    assert (block.cause, block.step) == ("clip", step)
    assert len(opened) < 8


@slow
def test_a_clip_of_one_scanned_entry():
    xs = ones() / 8
    xs[5, 2] = 1
    block = block_of(lambda xs, w: scanned(clip, w, xs), xs, W, partly=True)
    assert (block.cause, block.step, block.entries.sum()) == ("clip", 5, 1)


def test_a_scan_that_gets_no_gradient_stays_shut(opened):
    assert (block_of(clipped_after, W, ones()).cause, opened) == ("clip", [])


@slow
def test_a_cause_is_found_in_a_scan_whose_gradient_is_nan():
    def loss(w, h, xs):
        def body(h, x):
            return h + x * lax.stop_gradient(w), None  # here

        return (nan * lax.scan(body, h, xs)[0]).sum()

    block = tape.blocked(tape.record(loss, W, W, ones()))["[0]"]
    assert (block.cause, block.step) == ("stop_gradient", 0)


def clipped_after(w, xs):
    return clip(lax.scan(lambda h, x: (h + x, h), w, xs)[1]).sum()


def frozen(w, xs):
    return scanned(lambda x: x * lax.stop_gradient(w), W, xs)  # here


def other_branch(w, xs):
    return scanned(lambda x: lax.cond(x[0] > 0, lambda: x, lambda: x * w), W, xs)  # here


def only_logged(w, xs):
    return lax.scan(lambda h, x: (h + x, lax.stop_gradient(w)), W, xs)[0].sum()


def only_tested(w, xs):
    return lax.while_loop(lambda h: h[0] < w[0], lambda h: h + xs[0], -W).sum()  # here


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (frozen, "stop_gradient"),
        pytest.param(other_branch, "where", marks=slow),
        (only_logged, "unused"),
        (only_tested, "discrete"),
        (lambda w, xs: scanned(lambda x: clip(w), W, xs[:0]), "unused"),
    ],
)
def test_other_causes_in_and_after_a_loop(loss, cause):
    assert block_of(loss, W, ones()).cause == cause
