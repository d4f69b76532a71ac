"""Every kernel with no table computes what its plain reference does.

The references run in float64. A GPU's branches are chosen by hand here, and run on this device.
"""

import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from policysample import _kernels
from policysample._kernels import dispatch
from policysample._kernels.random.elements import Elements
from policysample._kernels.replay import priority_tree
from policysample._kernels.replay.priority_tree import Tree
from tests.support import as_float64, assert_trees_close, inf, nan, normals, quick_jit

# Keeps what is traced with a forced form out of the caches that other tests use.
IN_CACHE_KEY = jax.make_user_context(None)
MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(_kernels.__path__, f"{_kernels.__name__}.")
]
KERNELS = {
    name.removesuffix("_reference"): module
    for module in MODULES
    for name, member in vars(module).items()
    if name.endswith("_reference") and member.__module__ == module.__name__
}


def uniforms(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.01, 0.99, shape).astype(np.float32)


def logits(classes):
    """Rows with no mask, with some classes masked, and with all."""
    x = 2 * normals(3, classes)
    x[1, 1::2] = x[2] = -inf
    return x


def dense(weights, x):
    return jnp.tanh(x @ weights)


def with_nan(x):
    return np.vstack([x, np.where(np.arange(x.shape[1]) == 1, nan, x[0])])


def words(*shape):
    return list(np.random.default_rng(0).integers(2**32, size=shape, dtype=np.uint32))


def elements(*shape):
    position = np.arange(np.prod(shape), dtype=np.uint32).reshape(shape)
    return Elements(np.array(words(2)), np.array(words(4)), position)


def tail():
    """A slope, a width, the mass up to it, and the density there."""
    slope, width = 2 * uniforms(2, 40)
    steps = np.linspace(0, 1, 4001)[:, None] * width
    densities = np.exp(-steps * (slope + steps / 2))
    return np.float32([slope, width, np.trapezoid(densities, steps, axis=0), densities[-1]])


def beta(a, b):
    """Concentrations, uniforms, and the logits at them."""
    a, b, u = a * uniforms(12) + 0.5, b * uniforms(12, seed=1) + 0.5, uniforms(12, seed=2)
    return a, b, u, np.float32(special.logit(special.betaincinv(*map(as_float64, (a, b, u)))))


def weight_tree(weights):
    """Over 256 weights, so with two levels."""
    rows = weights.reshape(16, 16)
    least = np.where(rows > 0, rows, inf).min(1)
    return Tree(np.concatenate([rows.sum(1), weights]), least, np.float32(1))


def case(*arguments, tolerance=2e-6, **options):
    return arguments, options, tolerance


SLOPE, WIDTH, MASS, EDGE = tail()
CENTRAL_MASS = np.float32(np.sqrt(np.pi / 2) * special.erf(WIDTH / np.sqrt(2)))
ROWS = np.int32([[0, 6], [1, 7], [3, 8]])
RUNS = np.arange(32, dtype=np.int32)[:, None] + np.int32([[5, 2**17 - 9]])
TREE = weight_tree(normals(256).clip(0))
DEEP_TREE = jax.device_get(priority_tree.zeros(5000))
# The sizes lie on both sides of each kernel's changes of method.
HALVES = [(jnp.bfloat16, jnp.bfloat16), (np.float32, jnp.bfloat16)]


def cutting_product(decay, x):
    return jnp.where(decay == 0, 0, decay * x)


CASES = {
    "call_on_rows": [case(np.negative, jax.ShapeDtypeStruct((3,), "i4"), np.int32([1, 2, 3]))],
    "add_to_classes": [
        case(normals(3, s), np.int32(5 * uniforms(3, s)), normals(3, 5)) for s in (1, 4, 40)
    ],
    "as_columns": [case(normals(3), normals(3) > 0)],
    "bernoulli_quantile": [case(with_nan(logits(9)), uniforms(4, 9))],
    "beta_about_mean": [case(*beta(9, 300)[:2])],
    "beta_logit_quantile": [case(*beta(9, 300)[:3], tolerance=2e-5)],
    "beta_quantile_partials": [case(*beta(9, 30), tolerance=2e-5)],
    "by_rows": [case(dense, normals(3, 2), normals(rows, 3)) for rows in (5, 384, 9 * 2050)],
    "class_weights": [case(x := with_nan(logits(5)[:2]), np.nanmax(x, 1, keepdims=True))],
    "convolve": [
        case(normals(2, 7, 6, 2), normals(3, 2, 2, 4), normals(4), stride, tolerance=1e-5)
        for stride in (1, 2)
    ],
    "diagonal": [case(normals(2, 3, 3))],
    "digamma_minus_log": [case(30 * uniforms(9))],
    "downcast": [case(normals(99), jnp.bfloat16)],
    "draw_places": [case(TREE, np.int32(201), np.int32(70), uniforms(99, 2), size=256)],
    "elementwise": [case(jnp.arctan2, normals(2, d), normals(d, seed=1)) for d in (2, 3)],
    "enclosing_interval": [
        case(np.arange(k, dtype=np.float32), (k * normals(2, 40)).round() / 2) for k in (2, 12)
    ],
    "edges_around": [case(np.cumsum(uniforms(5)))],
    "exp": [case(with_nan(logits(9)))],
    "exp2_up_to_one": [case(with_nan(logits(9)))],
    "exp_non_positive": [case(-np.abs(with_nan(logits(9))))],
    "contract": [
        case("td,vd->tv", *(normals(3, 9).astype(x) for x in dtypes)) for dtypes in HALVES
    ],
    "for_each_sample": [case((normals(3), normals(1)), normals(2, 3))],
    "gru_states": [case(normals(5, 2, 9), normals(3, 9), normals(2, 3), normals(5, 2, 1) > 0.5)],
    "halves": [case(normals(3, 4))],
    "log_sigmoids": [case(with_nan(logits(9)))],
    "log_tail": [case(np.linspace(-30, 30, 601, dtype=np.float32))],
    "mean_in_chunks": [
        case(lambda w, x: dense(w, x).mean(0), normals(3, 2), normals(rows, 3))
        for rows in (4099, 3 * 1367)
    ],
    "lower_matvec": [case(normals(2, n, n), normals(2, n)) for n in (3, 25)],
    "matmul": [case(normals(2, n, n), normals(2, n, 2), tolerance=1e-5) for n in (3, 25)],
    "normal32": [case(elements(3, 5))],
    "normal32_in_order": [case(elements(2, 64))],
    "philox": [case(words(4, 7), words(2), tolerance=0)],
    "read_rings": [case(normals(4, 3, 2), np.arange(9), np.arange(9) % 3, np.True_)],
    "read_runs": [
        case(normals(7, 3, 2, 4), ROWS, ROWS + np.int32([1, 0]), np.int32([[2, 0]]), np.True_),
        case(normals(2**17, 8, 2, 4), RUNS, RUNS + (RUNS % 9 > 0), np.int32([[7, 0]]), np.True_),
    ],
    "row_argmax": [case(with_nan(logits(k).round()), tolerance=0) for k in (5, 40, 301)],
    "row_max": [case(logits(k)) for k in (5, 40)],
    "row_nanmax": [case(with_nan(logits(k))) for k in (5, 70)],
    "first_positions": [case(np.int32(4 * uniforms(3, 11)) - 1)],
    "sum_backwards": [
        case(
            lambda x, y, gamma: (x, gamma * y**9),
            (with_nan(normals(*shape)), uniforms(shape[0] + 1, shape[1]), gamma),
            cutting_product,
        )
        for shape, gamma in [((36, 2), 0.9), ((130, 2), 0.9), ((5, 32), uniforms(1, 32))]
    ],
    "sum_windows": [
        case(*normals(2, 30, 2), uniforms(30, 2), normals(30, 2) > 1.5, n, cutting_product)
        for n in (1, 5, 24)
    ],
    "segment_sums": [case(normals(3, 11), np.int32(4 * uniforms(3, 11)))],
    "packed": [case(normals(3, 70) > 0, tolerance=0)],
    "unpacked": [case(np.array(words(2, 4)), 50, x) for x in (None, np.int32([0, 31, 64, 78]))],
    "set_weights": [
        case(TREE, np.int32([7, 7, -1, 255]), np.float32([3, 2, 0, 0]), size=256),
        *(
            case(DEEP_TREE, np.int32(4999 * uniforms(n)), uniforms(n, seed=1), size=5000)
            for n in (1, 3, 40)
        ),
    ],
    "shuffled": [case(np.array(words(32, 2)), np.arange(50, dtype=np.int32), 50, tolerance=0)],
    "stacked_philox": [case(words(4, 7), words(2), tolerance=0)],
    "stirling_remainder": [case(30 * uniforms(9))],
    "sum_pair": [
        case(lambda x, s: (x * s, x * x), [uniforms(2, k)], normals(2)) for k in (5, 129, 16400)
    ],
    "sum_entries": [case(normals(3, d)) for d in (5, 40)],
    "tail_mass": [case(SLOPE, WIDTH)],
    "central_mass": [case(WIDTH)],
    "central_quantile": [case(-0.3 * CENTRAL_MASS, WIDTH, 0.7 * CENTRAL_MASS)],
    "tail_moment": [case(SLOPE, WIDTH, MASS, EDGE)],
    "tail_quantile": [case(SLOPE, WIDTH, 0.3 * MASS, 0.7 * MASS)],
    "take_actions": [case(logits(5), np.int32([[0, 4], [1, 3], [2, 2]]))],
    "take_classes": [case(normals(3, 5), np.int32(5 * uniforms(3, 2)))],
    "where_rare": [
        case(normals(2, 3) > x, jnp.exp, (normals(2, 3),), normals(2, 3, seed=1)) for x in (0, 9)
    ],
    "word_at": [case(elements(3, 5), tolerance=0)],
}


def run(f, arguments, options, convert=lambda x: x):
    """Compile `f` with the NumPy arrays traced, and all else static."""
    leaves, structure = jax.tree.flatten(arguments)
    arrays = {i: convert(x) for i, x in enumerate(leaves) if isinstance(x, np.ndarray | np.generic)}

    def call(arrays):
        return f(*structure.unflatten(arrays.get(i, x) for i, x in enumerate(leaves)), **options)

    return quick_jit(call)(arrays)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_both_forms_agree_with_the_reference(name, monkeypatch):
    kernel, reference = (getattr(KERNELS[name], name + suffix) for suffix in ("", "_reference"))
    for arguments, options, tolerance in CASES[name]:
        with jax.enable_x64():
            widened = lambda x: as_float64(x) if x.dtype == np.float32 else x  # noqa: E731
            expected = run(reference, arguments, options, widened)
        for form in ("cpu", "default"):
            monkeypatch.setattr(dispatch, "platform_dependent", lambda *x, f=form, **by: by[f](*x))
            with IN_CACHE_KEY(form):
                assert_trees_close(run(kernel, arguments, options), expected, tolerance)


def test_every_reference_has_cases():
    assert KERNELS.keys() == CASES.keys()


def test_tuning_stays_among_the_kernels():
    tuning = re.compile(r"\bbarrier\(|platform_dependent|version_info|xla\.backend|by_backend")
    package = Path(_kernels.__file__).parents[1]
    tuned = [path for path in package.rglob("*.py") if tuning.search(path.read_text())]
    assert {path.relative_to(package).parts[0] for path in tuned} == {"_kernels"}


def test_only_the_dispatcher_chooses_a_platform_or_sets_a_barrier():
    package = Path(_kernels.__file__).parents[1]
    calls = re.compile(r"platform_dependent|lax\.optimization_barrier")
    assert [x.name for x in package.rglob("*.py") if calls.search(x.read_text())] == ["dispatch.py"]
