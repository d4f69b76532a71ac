"""Rows for batched linear algebra. Errors are relative."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import policysample as ps
from benchmarks.case import (
    Case,
    Contender,
    Race,
    checked_rows,
    copy_floor,
    over_rows,
    relative_error,
)

_Function = Callable[..., Any]


matmul = functools.partial(jnp.matmul, precision="highest")
_potrf = functools.partial(lax.linalg.cholesky, symmetrize_input=False)
trsm = functools.partial(jax.scipy.linalg.solve_triangular, lower=True)


class _Work(NamedTuple):
    """`arguments` are made from the matrices. The first peer in float64 is the reference."""

    ours: _Function
    peers: dict[str, _Function]
    torch: _Function | None = None
    arguments: _Function = lambda a: [a]
    checked_results: int | None = None


def case(work: str, batch: int, n: int) -> Case:
    """One of `WORKS` or `CHAINS`, on a batch of positive-definite matrices."""
    shape = f"{batch} {'matrix' if batch == 1 else 'matrices'} x {n} dimensions"
    return Case(work, shape, functools.partial(_race, work, batch, n))


def positive_definite(batch: int, n: int) -> jax.Array:
    """Well-conditioned matrices. Beyond 4096 of them, they repeat."""
    x = np.random.default_rng(0).standard_normal((min(batch, 4096), n, n + 2), np.float32)
    a = x @ x.mT / n + 0.5 * np.eye(n, dtype=np.float32)
    return jnp.asarray(np.resize(a, (batch, n, n)))


def _with_gradient(function: _Function) -> _Function:
    def both(*arguments: jax.Array) -> tuple[jax.Array, ...]:
        value, vjp = jax.vjp(function, *arguments)
        # Constant weights would let XLA fold a product with a matrix result's cotangent.
        return value, *vjp(value if value.ndim == arguments[0].ndim else jnp.ones_like(value))

    return both


def logdet_by_cholesky(a: jax.Array) -> jax.Array:
    return 2 * jnp.log(jnp.linalg.diagonal(jnp.linalg.cholesky(a))).sum(-1)


def logdet_by_lu(a: jax.Array) -> jax.Array:
    return jnp.linalg.slogdet(a).logabsdet


def _logdet_in_torch(torch: Any, a: Any) -> Any:
    lower = torch.linalg.cholesky_ex(a).L
    return 2 * torch.linalg.diagonal(lower).log().sum(-1), torch.cholesky_inverse(lower)


def matrix_function(f: _Function, a: jax.Array) -> jax.Array:
    values, vectors = jnp.linalg.eigh(a)
    return matmul(vectors * f(values)[..., None, :], vectors.mT)


def _system(a: jax.Array, columns: Any = slice(None)) -> list[jax.Array]:
    return [jnp.linalg.cholesky(a), a[..., ::-1, columns]]


def _two_gaussians(a: jax.Array) -> list[jax.Array]:
    return [a, a[..., ::-1, ::-1], a[..., 0]]


def gaussian_kl(
    cholesky: _Function, solve: _Function, p: jax.Array, q: jax.Array, shift: jax.Array
) -> Any:
    """Between Gaussians with the covariances `p` and `q`, whose means differ by `shift`."""
    p, q = cholesky(p), cholesky(q)
    squares = (solve(q, p) ** 2).sum((-2, -1)) + (solve(q, shift[..., None]) ** 2).sum((-2, -1))
    log_ratio = jnp.log(jnp.linalg.diagonal(q) / jnp.linalg.diagonal(p)).sum(-1)
    return 0.5 * (squares - p.shape[-1]) + log_ratio


def _kl_by_the_head(p: jax.Array, q: jax.Array, shift: jax.Array) -> jax.Array:
    head = ps.multivariate_normal
    return head.kl(head.from_covariance(shift, p), head.from_covariance(jnp.zeros_like(shift), q))


def _kalman_step(
    cholesky: _Function, solve: _Function, prior: jax.Array, noise: jax.Array, residual: jax.Array
) -> tuple[jax.Array, ...]:
    """Observe the whole state: the mean's change, the new covariance and the log-likelihood."""
    lower = cholesky(prior + noise)
    weighted = solve(lower, residual[..., None])
    log_scale = jnp.log(jnp.linalg.diagonal(lower)).sum(-1)
    log_likelihood = -0.5 * (residual * weighted[..., 0]).sum(-1) - log_scale
    return matmul(prior, weighted), prior - matmul(prior, solve(lower, prior)), log_likelihood


def cho_solve(lower: jax.Array, b: jax.Array) -> jax.Array:
    return jax.scipy.linalg.cho_solve((lower, True), b)


def _against(ours: _Function, plain: _Function, arguments: _Function = lambda a: [a]) -> _Work:
    return _Work(ours, {"jnp": plain}, arguments=arguments)


_plain_kl = _with_gradient(functools.partial(gaussian_kl, jnp.linalg.cholesky, trsm))
_vector_system = functools.partial(_system, columns=slice(1))

WORKS = {
    "cholesky": _Work(
        ps.linalg.cholesky,
        {"jnp": jnp.linalg.cholesky, "lax": _potrf},
        lambda torch, a: torch.linalg.cholesky_ex(a),
    ),
    "logdet and gradient": _Work(
        _with_gradient(ps.linalg.logdet),
        {
            "cholesky": _with_gradient(logdet_by_cholesky),
            "slogdet": _with_gradient(logdet_by_lu),
        },
        _logdet_in_torch,
    ),
    "eigh": _Work(
        ps.linalg.eigh,
        {
            "jnp": jnp.linalg.eigh,
            "lax": lambda a: lax.linalg.eigh(a, symmetrize_input=False)[::-1],
        },
        lambda torch, a: torch.linalg.eigh(a),
        checked_results=1,  # The peers' eigenvectors have arbitrary signs.
    ),
}

# What is built on those three, up to whole computations.
CHAINS = {
    "logdet": _Work(ps.linalg.logdet, {"cholesky": logdet_by_cholesky, "slogdet": logdet_by_lu}),
    "cholesky and gradient": _against(
        _with_gradient(ps.linalg.cholesky), _with_gradient(jnp.linalg.cholesky)
    ),
    "solve_triangular, vectors": _against(ps.linalg.solve_triangular, trsm, _vector_system),
    "solve_triangular, matrices": _against(ps.linalg.solve_triangular, trsm, _system),
    "cho_solve, vectors": _against(ps.linalg.cho_solve, cho_solve, _vector_system),
    "cho_solve, matrices": _against(ps.linalg.cho_solve, cho_solve, _system),
    "cho_solve and gradient": _against(
        _with_gradient(ps.linalg.cho_solve), _with_gradient(cho_solve), _system
    ),
    "sqrtm and gradient": _against(
        _with_gradient(ps.linalg.sqrtm),
        _with_gradient(functools.partial(matrix_function, jnp.sqrt)),
    ),
    "funm and gradient": _against(
        _with_gradient(lambda a: ps.linalg.funm(a, jnp.log)),
        _with_gradient(functools.partial(matrix_function, jnp.log)),
    ),
    "KL by solves and gradient": _against(
        _with_gradient(
            functools.partial(gaussian_kl, ps.linalg.cholesky, ps.linalg.solve_triangular)
        ),
        _plain_kl,
        _two_gaussians,
    ),
    "multivariate KL and gradient": _against(
        _with_gradient(_kl_by_the_head), _plain_kl, _two_gaussians
    ),
    "Kalman step": _against(
        functools.partial(_kalman_step, ps.linalg.cholesky, ps.linalg.cho_solve),
        functools.partial(_kalman_step, _potrf, cho_solve),
        _two_gaussians,
    ),
}


def _race(name: str, batch: int, n: int, mapped: bool) -> Race:
    work = (WORKS | CHAINS)[name]
    a = positive_definite(batch, n)
    arguments = work.arguments(a)

    @functools.cache
    def expected() -> list[np.ndarray]:
        with jax.enable_x64():
            results = jax.jit(next(iter(work.peers.values())))(*map(checked_rows, arguments))
            return list(map(np.asarray, jax.tree.leaves(results)))[: work.checked_results]

    def error(results: Any) -> float:
        return relative_error(jax.tree.leaves(results)[: work.checked_results], expected())

    def contender(function: _Function) -> Contender:
        return Contender(over_rows(function, mapped), arguments, error)

    peers = {peer: contender(function) for peer, function in work.peers.items()}
    torch = Contender(work.torch, arguments) if work.torch else None
    return Race(contender(work.ours), peers, copy_floor(a), torch)
