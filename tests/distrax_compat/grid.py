"""A seeded grid of distributions, and all that distrax or its stand-in says about each.

distrax needs a nightly build of TensorFlow Probability, so tests read its answers from
`golden.json`. `python -m tests.distrax_compat.grid` writes that file from the installed distrax.
"""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import normals, quick_jit

GOLDEN = Path(__file__).with_name("golden.json")


class Case(NamedTuple):
    """`make(distrax, *parameters)` takes normal numbers of these `shapes`.

    `value` maps normal numbers of `value_shape` to events. `reads` names what distrax offers.
    """

    make: Callable
    shapes: list[tuple[int, ...]]
    value: Callable
    value_shape: tuple[int, ...]
    reads: str


def classes(x):
    """From one below the first of three classes to one above the last."""
    return jnp.argsort(x.ravel()).reshape(x.shape) % 5 - 1


def identity(x):
    return x


def triangular(x):
    return 0.3 * x + 2 * jnp.broadcast_to(jnp.eye(x.shape[-1]), x.shape)


def squashed(d, loc, x):
    gaussian = d.MultivariateNormalDiag(loc, exp(x))
    rescaled = d.Chain([d.ScalarAffine(jnp.array([0.5, 0.0, -0.5]), 2.0), d.Tanh()])
    return d.Transformed(gaussian, d.Block(rescaled, 1))


exp, sigmoid = jnp.exp, jax.nn.sigmoid
OF_VALUE = "log_prob prob cdf log_cdf survival_function log_survival_function"
COMMON = "log_prob entropy kl_divergence cross_entropy index"
MOMENTS = "mean variance stddev"
CLASSES = f"{COMMON} prob cdf mode logits probs num_categories"
SCALAR = f"{COMMON} {OF_VALUE} {MOMENTS}"
VECTOR = f"{COMMON} {MOMENTS} prob median mode covariance loc"
MASK = np.float32([[0, 1, 0], [1, 1, 1]])

CASES = {
    "Categorical": Case(lambda d, x: d.Categorical(x), [(2, 3)], classes, (3, 2), CLASSES),
    "Categorical of probs": Case(
        lambda d, x: d.Categorical(probs=exp(x), dtype=float), [(2, 3)], classes, (5, 1), CLASSES
    ),
    "Categorical less 1e10": Case(
        lambda d, x: d.Categorical(x - 1e10 * MASK[0][None]),
        [(2, 3)],
        lambda x: 2.0 * (x > 0),
        (2,),
        f"{COMMON} probs mode",
    ),
    "Categorical all less 1e10": Case(
        lambda d, x: d.Categorical(x - 1e10 * MASK),
        [(2, 3)],
        lambda x: 2 * (x > 0),
        (),
        "log_prob entropy probs",
    ),
    "Softmax": Case(
        lambda d, x, t: d.Softmax(x, exp(t)),
        [(2, 3), ()],
        classes,
        (3, 2),
        f"{COMMON} probs temperature unscaled_logits",
    ),
    "Greedy": Case(
        lambda d, x: d.Greedy(jnp.sign(x)),
        [(2, 3)],
        classes,
        (3, 2),
        "prob entropy mode probs preferences index",
    ),
    "EpsilonGreedy": Case(
        lambda d, x, e: d.EpsilonGreedy(jnp.sign(x), sigmoid(e)),
        [(2, 3), ()],
        classes,
        (3, 2),
        f"{COMMON} mode probs preferences epsilon",
    ),
    "Bernoulli": Case(
        lambda d, x: d.Bernoulli(x),
        [(2, 3)],
        lambda x: x > 0,
        (2, 1),
        f"{COMMON} {MOMENTS} prob cdf log_cdf mode logits probs",
    ),
    "Bernoulli of probs": Case(
        lambda d, x: d.Bernoulli(probs=sigmoid(x), dtype=bool),
        [(3,)],
        sigmoid,
        (2, 1),
        f"{COMMON} {MOMENTS} cdf mode logits probs",
    ),
    "Normal": Case(
        lambda d, loc, x: d.Normal(loc, exp(0.3 * x)),
        [(2, 1), (2,)],
        identity,
        (2,),
        f"{SCALAR} median mode loc scale",
    ),
    "Uniform": Case(
        lambda d, x, y: d.Uniform(-exp(x), exp(y)),
        [(2, 1), (2,)],
        identity,
        (2, 1, 1),
        f"{COMMON} {MOMENTS} prob cdf median low high range",
    ),
    "Beta": Case(
        lambda d, x, y: d.Beta(1 + exp(x), 1 + exp(y)),
        [(2, 1), (1,)],
        sigmoid,
        (2,),
        f"{COMMON} {MOMENTS} prob mode alpha beta",
    ),
    "MultivariateNormalDiag": Case(
        lambda d, loc, x: d.MultivariateNormalDiag(loc, exp(0.3 * x)),
        [(2, 3), (3,)],
        identity,
        (2, 1, 3),
        f"{VECTOR} cdf log_cdf scale_diag",
    ),
    "MultivariateNormalDiag of either sign": Case(
        lambda d, x: d.MultivariateNormalDiag(scale_diag=x + jnp.sign(x)),
        [(2, 2)],
        identity,
        (2,),
        f"{COMMON} {MOMENTS} scale_diag",
    ),
    "MultivariateNormalTri": Case(
        lambda d, loc, x: d.MultivariateNormalTri(loc, triangular(x)),
        [(2, 2), (2, 2)],
        identity,
        (2, 1, 2),
        f"{VECTOR} scale_tri",
    ),
    "MultivariateNormalTri upper": Case(
        lambda d, loc, x: d.MultivariateNormalTri(loc, triangular(x), is_lower=False),
        [(2,), (2, 2, 2)],
        identity,
        (2,),
        f"{VECTOR} scale_tri is_lower",
    ),
    "Independent": Case(
        lambda d, loc, x: d.Independent(d.Normal(loc, exp(0.3 * x))),
        [(2, 2, 1), (2,)],
        identity,
        (2, 2),
        f"{COMMON} {MOMENTS} cdf median mode reinterpreted_batch_ndims",
    ),
    "Independent classes": Case(
        lambda d, x: d.Independent(d.Categorical(x), 1),
        [(2, 2, 3)],
        lambda x: 1 * (x > 0),
        (2, 2),
        f"{COMMON} mode",
    ),
    "Transformed by Tanh": Case(
        lambda d, loc, x: d.Transformed(d.Normal(loc, exp(0.3 * x)), d.Tanh()),
        [(2, 3), ()],
        jnp.tanh,
        (3,),
        "log_prob prob kl_divergence bijector",
    ),
    "Transformed by Block and Chain": Case(
        squashed, [(2, 3), (3,)], jnp.tanh, (2, 3), "log_prob bijector"
    ),
    "Transformed by ScalarAffine": Case(
        lambda d, x, y, z: d.Transformed(
            d.Normal(x, 2.0),
            d.Chain([d.ScalarAffine(y, -exp(z)), d.ScalarAffine(1.0, log_scale=z)]),
        ),
        [(2,), (2, 1), ()],
        identity,
        (2, 2),
        "log_prob entropy mean mode bijector",
    ),
}


def read(distribution, name, other, value):
    if name == "index":
        return distribution[..., ::-1][None].entropy()
    if name == "bijector":
        bijector = distribution.bijector
        both = (*bijector.forward_and_log_det(value), *bijector.inverse_and_log_det(value))
        return jnp.concatenate([x.ravel() for x in both])
    member = getattr(distribution, name)
    if name in ("kl_divergence", "cross_entropy"):
        return member(other)
    if name in OF_VALUE.split():
        return member(value)
    return member() if callable(member) else member


def inputs(case, seed=0):
    """The parameters of two distributions, and the numbers that become events."""
    shapes = [*case.shapes, *case.shapes, case.value_shape]
    *parameters, x = (normals(*shape, seed=[seed, i]) for i, shape in enumerate(shapes))
    return parameters[: len(case.shapes)], parameters[len(case.shapes) :], x


@functools.cache
def _readings(distrax, name):
    case = CASES[name]

    def total(p, q, x):
        p, q, value = case.make(distrax, *p), case.make(distrax, *q), case.value(x)
        found = {name: jnp.asarray(read(p, name, q, value)) for name in case.reads.split()}
        terms = (
            jnp.where(jnp.isfinite(y), y, 0) * normals(*y.shape, seed=i)
            for i, y in enumerate(found.values())
        )
        return sum(term.sum() for term in terms), found

    return quick_jit(jax.grad(total, (0, 1, 2), has_aux=True))


def answers(distrax, name, seed=0):
    """Each reading, the gradient of a random sum of them all, and the shapes of samples."""
    case = CASES[name]
    p, q, x = inputs(case, seed)
    gradients, found = _readings(distrax, name)(p, q, x)
    found["gradient"] = np.concatenate([np.ravel(x) for x in jax.tree.leaves(gradients)])
    shapes = {}

    def sample(*p):
        d = case.make(distrax, *p)
        shapes.update(batch=d.batch_shape, event=d.event_shape, dtype=np.dtype(d.dtype).name)
        return d.sample(seed=0, sample_shape=5), d.sample_and_log_prob(seed=0, sample_shape=(4, 5))

    drawn = [[x.shape, x.dtype.name] for x in jax.tree.leaves(jax.eval_shape(sample, *p))]
    return {**found, "shapes": json.dumps({**shapes, "samples": drawn})}


def _stored(x):
    return x if isinstance(x, str) else np.vectorize(lambda y: float(f"{y:.7g}"))(x).tolist()


if __name__ == "__main__":
    import distrax

    stored = {name: {k: _stored(x) for k, x in answers(distrax, name).items()} for name in CASES}
    lines = (f"{json.dumps(name)}: {json.dumps(x)}" for name, x in stored.items())
    GOLDEN.write_text("{\n" + ",\n".join(lines) + "\n}\n")
