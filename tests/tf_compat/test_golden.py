"""golden.json holds outputs of TensorFlow 2.22.0, on an x86-64 CPU with one thread and no XLA."""

import collections
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from policysample import tf_compat as tf
from tests.support import assert_equal, raises

CASES = json.loads(Path(__file__).with_name("golden.json").read_text())["cases"]


def cases(*ops):
    chosen = [case for case in CASES if case["op"] in ops]
    pairs = [(case["inputs"], case["outputs"]) for case in chosen]
    return pytest.mark.parametrize(("given", "expected"), pairs, ids=[c["id"] for c in chosen])


def tensor(spec):
    dtype = jnp.dtype(spec["dtype"])
    parsed = np.array(spec["data"], dtype if jnp.issubdtype(dtype, jnp.integer) else np.float64)
    return parsed.astype(dtype).reshape(spec["shape"])


def seed(given):
    return np.array(given["seed"], given["seed_dtype"])


def assert_matches(found, spec, ulp=0):
    found, expected = np.asarray(found), tensor(spec)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if ulp and expected.size:
        np.testing.assert_array_max_ulp(found, expected, ulp)
    else:
        assert_equal(found, expected)


def test_every_vector_is_run():
    assert collections.Counter(case["op"] for case in CASES) == {
        "philox": 13,
        "scramble": 29,
        "bits": 15,
        "uniform": 20,
        "normal": 22,
        "categorical": 78,
        "categorical_error": 5,
        "multinomial": 7,
        "generator": 21,
    }


@cases("philox")
def test_words(given, expected):
    stream = ps.random.Stream(given["key"], given["counter"])
    assert_matches(ps.random.bits(stream, given["n"]), expected["result"])


@cases("scramble")
def test_seeds(given, expected):
    for form in (seed(given), given["seed"]):
        stream = tf.stateless_stream(form)
        assert {"key": stream.key.tolist(), "counter": stream.counter.tolist()} == expected


@cases("bits", "uniform")
def test_uniform(given, expected):
    found = tf.stateless_uniform(given["shape"], seed(given), given["dtype"])
    assert_matches(found, expected["result"])


@cases("normal")
def test_normal(given, expected):
    found = tf.stateless_normal(given["shape"], seed(given), given["dtype"])
    assert_matches(found, expected["result"], ulp=4)


@cases("categorical")
@pytest.mark.slow
def test_categorical(given, expected):
    logits = tensor(given["logits"])
    found = tf.stateless_categorical(logits, given["num_samples"], seed(given), given["dtype"])
    assert_matches(found, expected["result"])


@cases("categorical_error")
def test_categorical_errors(given, expected):
    assert expected == {"error": "InvalidArgumentError"}
    with raises(ValueError, "tf_compat.stateless_categorical"):
        tf.stateless_categorical(tensor(given["logits"]), given["num_samples"], seed(given))


@cases("multinomial")
@pytest.mark.slow
def test_multinomial(given, expected):
    stream = ps.random.stream(*given["seed"])
    for call, result in zip(given["calls"], expected["results"], strict=True):
        logits = tensor(call["logits"])
        found, stream = tf.multinomial(stream, logits, call["num_samples"], given["dtype"])
        assert_matches(found, result)


@cases("generator")
def test_generator(given, expected):
    stream = ps.random.Stream(given["key"], given["counter"])
    for call, result, counter in zip(given["calls"], *expected.values(), strict=True):
        is_normal = call["kind"] == "normal"
        if is_normal and call["dtype"] == "float32":
            tuned = ps.random.normal(stream, call["shape"])
            np.testing.assert_allclose(tuned, tensor(result), rtol=0, atol=1e-5)
        draw = tf.generator_normal if is_normal else tf.generator_uniform
        found, stream = draw(stream, call["shape"], call["dtype"])
        assert_matches(found, result, ulp=4 * is_normal)
        assert stream.counter.tolist() == counter
        assert not jax.config.jax_enable_x64
