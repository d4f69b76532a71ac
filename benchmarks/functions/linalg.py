"""`ps.linalg`, and the Gaussian head that is built on it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import policysample as ps
from benchmarks import matrices
from benchmarks.functions import Function
from benchmarks.matrices import cho_solve, matmul, matrix_function, trsm

_MATRICES = ({"matrices": 8, "dimensions": 4}, {"matrices": 256, "dimensions": 17})
_STATES = ({"states": 8, "dimensions": 6}, {"states": 1024, "dimensions": 17})
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_SOLVES: dict[str, Callable[..., jax.Array]] = {"solve_triangular": trsm, "cho_solve": cho_solve}

_Params = ps.multivariate_normal.Params


def _covariances(rng: np.random.Generator, matrices: int, dimensions: int) -> list[Any]:
    """Their eigenvalues are apart, or no two programs would agree on the eigenvectors."""
    basis = np.linalg.qr(rng.normal(size=(matrices, dimensions, dimensions))).Q
    return [basis * np.geomspace(0.5, 3, dimensions) @ basis.mT]


def _vectors(rng: np.random.Generator, matrices: int, dimensions: int) -> list[Any]:
    return [rng.normal(size=(matrices, dimensions))]


def _vector_systems(rng: np.random.Generator, **sizes: int) -> list[Any]:
    return [np.linalg.cholesky(*_covariances(rng, **sizes)), *_vectors(rng, **sizes)]


def _matrix_systems(rng: np.random.Generator, **sizes: int) -> list[Any]:
    return [np.linalg.cholesky(*_covariances(rng, **sizes)), *_covariances(rng, **sizes)]


def _gaussians(rng: np.random.Generator, states: int, dimensions: int) -> list[Any]:
    lower, mean = _vector_systems(rng, matrices=states, dimensions=dimensions)
    return [_Params(mean, lower)]


def _two_gaussians(rng: np.random.Generator, **sizes: int) -> list[Any]:
    return [*_gaussians(rng, **sizes), *_gaussians(rng, **sizes)]


def _gaussians_and_actions(rng: np.random.Generator, states: int, dimensions: int) -> list[Any]:
    return [*_gaussians(rng, states, dimensions), *_vectors(rng, states, dimensions)]


def _shared_factor_and_actions(rng: np.random.Generator, **sizes: int) -> list[Any]:
    (mean, lower), action = _gaussians_and_actions(rng, **sizes)
    return [_Params(mean, lower[0]), action]


def _means_and_covariances(rng: np.random.Generator, states: int, dimensions: int) -> list[Any]:
    return [*_vectors(rng, states, dimensions), *_covariances(rng, states, dimensions)]


def _outputs(rng: np.random.Generator, states: int, dimensions: int) -> list[Any]:
    return [0.3 * rng.normal(size=(states, ps.multivariate_normal.output_size(dimensions)))]


def _try_cholesky(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """JAX tells only whether a factorization failed, and not where."""
    lower = jnp.linalg.cholesky(a)
    return lower, jnp.where(jnp.isnan(lower[..., 0, 0]), 0, -1)


def _with_common_signs(eigh: Callable[..., Any], a: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, vectors = eigh(a)
    return values, jnp.where(vectors[..., :1, :] < 0, -vectors, vectors)


def _for_vectors(solve: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda lower, b: solve(lower, b[..., None])[..., 0]


def _diagonal_by_a_mask(a: jax.Array) -> jax.Array:
    return jnp.where(jnp.eye(a.shape[-1], dtype=bool), a, 0).sum(-1)


def _log_scale(params: Any) -> jax.Array:
    return jnp.log(jnp.linalg.diagonal(params.scale_tril)).sum(-1)


def _log_density(params: Any, noise: jax.Array) -> jax.Array:
    return (-0.5 * noise**2 - _HALF_LOG_TWO_PI).sum(-1) - _log_scale(params)


def _sample_and_log_prob(key: jax.Array, params: Any) -> tuple[jax.Array, jax.Array]:
    noise = jax.random.normal(key, params.mean.shape)
    spread = jnp.einsum("...ij,...j->...i", params.scale_tril, noise, precision="highest")
    return params.mean + spread, _log_density(params, noise)


def _log_prob(params: Any, action: jax.Array) -> jax.Array:
    return _log_density(params, _for_vectors(trsm)(params.scale_tril, action - params.mean))


def _log_prob_by_one_solve(params: Any, action: jax.Array) -> jax.Array:
    return _log_density(params, trsm(params.scale_tril, (action - params.mean).T).T)


def _log_prob_by_the_inverse(params: Any, action: jax.Array) -> jax.Array:
    inverse = trsm(params.scale_tril, jnp.eye(action.shape[-1]))
    return _log_density(params, matmul(action - params.mean, inverse.T))


def _entropy(params: Any) -> jax.Array:
    return _log_scale(params) + params.mean.shape[-1] * (0.5 + _HALF_LOG_TWO_PI)


def _kl(p: Any, q: Any) -> jax.Array:
    return matrices.gaussian_kl(jnp.tril, trsm, p.scale_tril, q.scale_tril, p.mean - q.mean)


def _dimensions(flat: jax.Array) -> int:
    return (math.isqrt(9 + 8 * flat.shape[-1]) - 3) // 2


def _from_output(flat: jax.Array) -> Any:
    n = _dimensions(flat)
    mean, raw, pairs = jnp.split(flat, [n, 2 * n], -1)
    limit = jnp.where(raw < 0, 20.0, 2.0)
    identity = jnp.broadcast_to(jnp.eye(n), (*mean.shape, n))
    rows = identity.at[..., *np.tril_indices(n, -1)].set(pairs, unique_indices=True)
    rows /= jnp.linalg.norm(rows, axis=-1, keepdims=True)
    correlations = 0.99 * matmul(rows, rows.mT) + 0.01 * identity
    std = jnp.exp(limit * jnp.tanh(raw / limit))
    return _Params(mean, std[..., None] * jnp.linalg.cholesky(correlations))


def _linalg(name: str, plain: Any, inputs: Any = _covariances, **options: Any) -> Function:
    return Function(f"linalg.{name}", plain, inputs, _MATRICES, **options)


def _head(name: str, plain: Any, inputs: Any = _gaussians, **options: Any) -> Function:
    return Function(f"multivariate_normal.{name}", plain, inputs, _STATES, **options)


FUNCTIONS = [
    _linalg("cholesky", jnp.linalg.cholesky),
    _linalg("try_cholesky", _try_cholesky),
    _linalg("logdet", {"cholesky": matrices.logdet_by_cholesky, "slogdet": matrices.logdet_by_lu}),
    _linalg(
        "det", {"cholesky": lambda a: jnp.exp(matrices.logdet_by_cholesky(a)), "lu": jnp.linalg.det}
    ),
    *(
        _linalg(name, plain, inputs, differentiated=(0, 1), variant=variant)
        for name, solve in _SOLVES.items()
        for variant, plain, inputs in [
            ("vectors", _for_vectors(solve), _vector_systems),
            ("matrices", solve, _matrix_systems),
        ]
    ),
    _linalg(
        "eigh", functools.partial(_with_common_signs, jnp.linalg.eigh), call=_with_common_signs
    ),
    _linalg("sqrtm", functools.partial(matrix_function, jnp.sqrt)),
    _linalg("funm", functools.partial(matrix_function, jnp.log), call=lambda f, a: f(a, jnp.log)),
    _linalg("diag", {"diagonal": jnp.linalg.diagonal, "mask": _diagonal_by_a_mask}),
    _linalg(
        "diag_embed",
        {
            "diag": jnp.vectorize(jnp.diag, signature="(n)->(n,n)"),
            "product": lambda x: x[..., None] * jnp.eye(x.shape[-1]),
        },
        _vectors,
    ),
    _linalg(
        "trace",
        {"trace": jnp.linalg.trace, "diagonal": lambda a: jnp.linalg.diagonal(a).sum(-1)},
    ),
    _head("sample", lambda key, params: _sample_and_log_prob(key, params)[0], draws="states"),
    _head("sample_and_log_prob", _sample_and_log_prob, draws="states"),
    _head("log_prob", _log_prob, _gaussians_and_actions),
    _head(
        "log_prob",
        {"solve": _log_prob_by_one_solve, "inverse": _log_prob_by_the_inverse},
        _shared_factor_and_actions,
        in_axes=(_Params(0, None), 0),  # type: ignore[arg-type]
        variant="shared factor",
    ),
    _head("entropy", _entropy),
    _head("kl", _kl, _two_gaussians, differentiated=(0, 1)),
    _head("mode", lambda params: params.mean),
    _head("from_output", _from_output, _outputs, call=lambda f, flat: f(flat, _dimensions(flat))),
    _head(
        "from_covariance",
        lambda mean, cov: _Params(mean, jnp.linalg.cholesky(cov)),
        _means_and_covariances,
        differentiated=(0, 1),
    ),
]
