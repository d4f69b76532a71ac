"""Returns and advantages for each step of a trajectory."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from policysample._core.arguments import as_count, as_flags, per_row
from policysample._core.arrays import indices_along, promote_and_broadcast
from policysample._core.autodiff import nan_safe
from policysample._core.checks import check
from policysample._core.errors import public
from policysample._core.types import Array, ArrayLike
from policysample._kernels.xla.exp import exp
from policysample._kernels.xla.recurrence import shifted_back, sum_windows
from policysample.returns._steps import Steps, as_steps, scaled, sum_backwards, weighted


class VTrace(NamedTuple):
    """The result of `vtrace`.

    Attributes:
        targets: the critic's targets, `[T, ...]`.
        advantages: the importance-weighted advantages for the policy gradient, `[T, ...]`.
    """

    targets: Array
    advantages: Array


@public
def gae(
    *,
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike | None,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
    lam: ArrayLike,
    where: ArrayLike | None = None,
    stop_gradient: bool = True,
) -> Array:
    """Generalized advantage estimation (GAE).

        delta[t] = rewards[t] + gamma * next_values[t] - values[t]
        A[t] = delta[t] + gamma * lam * A[t + 1]

    Args:
        next_values: None takes `values` at the next step that counts, for arrays of whole episodes.
            One that does not end `terminated` then has no value to end on, and is NaN.
        where: which steps count, `[T, ...]`. The others, such as padding or a tool's output, give 0
            and are stepped over as if deleted from every array: they discount nothing, and their
            rewards and flags are ignored. An episode that goes on after such a gap bootstraps from
            `values` there, whatever `next_values` holds before the gap.

    Returns:
        The advantages `A`, `[T, ...]`. Add `values` to them to get a critic's targets.

    Examples:
        >>> print(ps.returns.gae(
        ...     rewards=[1, 1, 1], values=[1, 2, 10], next_values=[2, 4, 6],
        ...     terminated=[0, 0, 0], truncated=[0, 1, 0], gamma=0.5, lam=0.5))
        [ 1.25  1.   -6.  ]
    """
    has_next, next_values = next_values is not None, jnp.nan if next_values is None else next_values
    trajectory = rewards, next_values, terminated, truncated, gamma
    steps, values, lam = as_steps(*trajectory, stop_gradient, values=values, lam=lam)
    if where is not None:
        where = per_row("where", as_flags("where", where), steps.rewards.shape)
    return _gae(steps, values, lam, where, has_next)


@public
def discounted(
    *,
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
    stop_gradient: bool = True,
) -> Array:
    """Discounted returns, `G[t] = rewards[t] + gamma * G[t + 1]`.

    `next_values` is read only at a truncation and at the last step. If you have no critic, pass 0.

    Returns:
        The returns `G`, `[T, ...]`.

    Examples:
        >>> print(ps.returns.discounted(
        ...     rewards=[1, 1, 1], next_values=8, terminated=[0, 1, 0], truncated=[0, 0, 0],
        ...     gamma=0.5))
        [1.5 1.  5. ]
    """
    trajectory = rewards, next_values, terminated, truncated, gamma
    return _lambda_return(*as_steps(*trajectory, stop_gradient, lam=1.0))


@public
def n_step(
    *,
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
    n: int,
    stop_gradient: bool = True,
) -> Array:
    """Bootstrapped n-step returns.

    Each is the discounted sum of the rewards of steps `[t, t + n)`, plus
    `gamma**n * next_values[t + n - 1]`. A window stops early at the end of its episode or of the
    arrays.

    Args:
        n: the number of rewards before bootstrapping; a static integer of at least 1.

    Returns:
        The return from each step, `[T, ...]`.

    Examples:
        >>> print(ps.returns.n_step(
        ...     rewards=[1, 1, 1], next_values=[2, 4, 8], terminated=[0, 0, 1],
        ...     truncated=[0, 0, 0], gamma=0.5, n=2))
        [2.5 1.5 1. ]
    """
    (steps,) = as_steps(rewards, next_values, terminated, truncated, gamma, stop_gradient)
    return _n_step(steps, min(as_count("n", n, least=1), max(len(steps.rewards), 1)))


@public
def lambda_return(
    *,
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
    lam: ArrayLike,
    stop_gradient: bool = True,
) -> Array:
    """The lambda-returns of TD(lambda).

        G[t] = rewards[t] + gamma * ((1 - lam) * next_values[t] + lam * G[t + 1])

    Returns:
        The returns `G`, `[T, ...]`.

    Examples:
        >>> print(ps.returns.lambda_return(
        ...     rewards=[1, 1], next_values=[2, 4], terminated=[0, 0], truncated=[0, 0],
        ...     gamma=0.5, lam=0.5))
        [2.25 3.  ]
    """
    trajectory = rewards, next_values, terminated, truncated, gamma
    return _lambda_return(*as_steps(*trajectory, stop_gradient, lam=lam))


@public
def vtrace(
    *,
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    log_ratios: ArrayLike,
    gamma: ArrayLike,
    lam: ArrayLike,
    clip_rho: ArrayLike = 1.0,
    clip_c: ArrayLike = 1.0,
    stop_gradient: bool = True,
) -> VTrace:
    """V-trace (Espeholt et al., 2018), which corrects for actions that another policy took.

        delta[t] = rewards[t] + gamma * next_values[t] - values[t]
        rho, c = min(ratio, clip_rho), min(ratio, clip_c)
        E[t] = rho[t] * delta[t] + gamma * lam * c[t] * E[t + 1]
        targets[t] = values[t] + E[t]
        advantages[t] = rho[t] * (delta[t] + gamma * lam * E[t + 1])

    Here `ratio` is `exp(log_ratios)`. The paper has `lam = 1`.

    Args:
        log_ratios: each action's log-probability under the learner's policy, minus that under the
            behavior policy, `[T, ...]`.
        clip_rho: the upper limit of the importance weight `rho`.
        clip_c: the upper limit of the trace coefficient `c`.

    Returns:
        A `VTrace` with the `targets` and the `advantages`, each `[T, ...]`.

    Examples:
        >>> print(ps.returns.vtrace(
        ...     rewards=[1, 1], values=[1, 2], next_values=[2, 4], terminated=[0, 0],
        ...     truncated=[0, 0], log_ratios=[0, -jnp.inf], gamma=0.5, lam=1).targets)
        [2. 2.]
    """
    trajectory = rewards, next_values, terminated, truncated, gamma
    rates = {"lam": lam, "clip_rho": clip_rho, "clip_c": clip_c}
    arrays = as_steps(*trajectory, stop_gradient, values=values, log_ratios=log_ratios, **rates)
    return _vtrace(*arrays)


@public
def retrace(
    *,
    rewards: ArrayLike,
    next_values: ArrayLike,
    next_q: ArrayLike,
    next_log_ratios: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: ArrayLike,
    lam: ArrayLike = 1.0,
    stop_gradient: bool = True,
) -> Array:
    """Retrace (Munos et al., 2016): targets for Q-values, from actions that another policy took.

        c[t] = lam * min(exp(next_log_ratios[t]), 1)
        G[t] = rewards[t] + gamma * (next_values[t] + c[t] * (G[t + 1] - next_q[t]))

    No action follows the end of an episode or of the arrays. There `c` is 0, and `next_q` and
    `next_log_ratios` may hold anything.

    Args:
        next_values: the expected Q-value, under the learner's policy, at the observation that the
            action led to, before any reset.
        next_q: the Q-value of the action taken at that observation, which is step `t + 1`'s.
        next_log_ratios: that action's log-probability under the learner's policy, minus that under
            the behavior policy, `[T, ...]`.

    Returns:
        The targets `G` for the Q-value of each step's action, `[T, ...]`.

    Examples:
        >>> print(ps.returns.retrace(
        ...     rewards=[1, 1], next_values=[2, 4], next_q=[1, jnp.nan], next_log_ratios=[0, 0],
        ...     terminated=[0, 0], truncated=[0, 0], gamma=0.5))
        [3. 3.]
    """
    trajectory = rewards, next_values, terminated, truncated, gamma
    others = {"next_q": next_q, "next_log_ratios": next_log_ratios, "lam": lam}
    return _retrace(*as_steps(*trajectory, stop_gradient, **others))


@functools.partial(jax.jit, static_argnums=4)
def _gae(steps: Steps, values: Array, lam: Array, kept: Array | None, has_next: bool) -> Array:
    if kept is not None or not has_next:
        steps = steps._replace(next_values=_next_values(steps, values, kept, has_next))

    def coefficients(steps: Steps, values: Array, lam: Array, kept: Array) -> tuple[Array, Array]:
        one_step, values, lam = promote_and_broadcast(steps.one_step(), values, lam)
        deltas, decays, kept = promote_and_broadcast(one_step - values, steps.decays(lam), kept)
        return jnp.where(kept, deltas, 0), jnp.where(kept, decays, 1)

    kept = jnp.asarray(True) if kept is None else kept
    advantages = sum_backwards(coefficients, steps, values, lam, kept)
    kept, advantages = promote_and_broadcast(kept, advantages)
    return jnp.where(kept, advantages, 0)


def _next_values(steps: Steps, values: Array, kept: Array | None, has_next: bool) -> Array:
    """`values` at the episode's next kept step, after a gap or if there are no `next_values`."""
    values, next_values, stops, counts = promote_and_broadcast(
        values, steps.next_values, steps.stops, jnp.asarray(True if kept is None else kept)
    )
    goes_on = stops == 0
    if kept is not None:
        time = indices_along(counts, 0)
        goes_on &= time < jnp.where(counts, time, 0).max(0, keepdims=True, initial=0)
        values = sum_backwards(
            lambda x, counts: (jnp.where(counts, x, 0), 1 - counts), values, counts
        )
    if has_next:
        goes_on &= shifted_back(counts, 1) == 0
    else:
        check(
            "next_values=None has no value to bootstrap from, where an episode is truncated or "
            "goes on past the arrays; pass next_values, or mark a final step as terminated",
            lambda: ~goes_on & (counts > 0) & ~steps.terminated,
            place="at step",
        )
    return jnp.where(goes_on, shifted_back(values, 1), next_values)


@jax.jit
def _lambda_return(steps: Steps, lam: Array) -> Array:
    def coefficients(steps: Steps, lam: Array) -> tuple[Array, Array]:
        lam, _ = promote_and_broadcast(lam, steps.rewards)
        return steps.one_step(jnp.where(steps.stops, 1, 1 - lam)), steps.decays(lam)

    return sum_backwards(coefficients, steps, lam)


@functools.partial(jax.jit, static_argnums=1)
def _n_step(steps: Steps, n: int) -> Array:
    one_step, rewards, gamma = promote_and_broadcast(steps.one_step(), steps.rewards, steps.gamma)
    return sum_windows(one_step, rewards, gamma, steps.stops, n, scaled)


@jax.jit
def _vtrace(steps: Steps, values: Array, *arrays: Array) -> VTrace:
    def factors(steps: Steps, *arrays: Array) -> tuple[Array, ...]:
        one_step, values, log_ratios, lam, *clips = promote_and_broadcast(steps.one_step(), *arrays)
        return one_step - values, steps.decays(lam), *(_clipped_ratio(log_ratios, x) for x in clips)

    def coefficients(steps: Steps, *arrays: Array) -> tuple[Array, Array]:
        deltas, decays, rho, c = factors(steps, *arrays)
        return weighted(rho, deltas), scaled(decays, c)

    errors = sum_backwards(coefficients, steps, values, *arrays, times=weighted)
    deltas, decays, rho, _ = factors(steps, values, *arrays)
    advantages = weighted(rho, deltas + scaled(decays, shifted_back(errors, 1)))
    return VTrace(jnp.add(*promote_and_broadcast(values, errors)), advantages)


@jax.jit
def _retrace(steps: Steps, *arrays: Array) -> Array:
    def coefficients(steps: Steps, *arrays: Array) -> tuple[Array, Array]:
        one_step, next_q, log_ratios, lam = promote_and_broadcast(steps.one_step(), *arrays)
        decays = scaled(steps.decays(lam), _clipped_ratio(log_ratios, jnp.ones_like(lam)))
        return one_step - scaled(decays, next_q), decays

    return sum_backwards(coefficients, steps, *arrays)


def _clipped_ratio(log_ratio: Array, clip: Array) -> Array:
    def ratio(log_ratio: Array, clip: Array) -> Array:
        # The gradient of a ratio that overflows before it is clipped would be `0 * inf`.
        fixed = lax.stop_gradient(log_ratio)
        beyond = (exp(fixed) > clip) | jnp.isnan(clip)
        return jnp.where(beyond, clip, exp(jnp.where(beyond, fixed, log_ratio)))

    return nan_safe(ratio, log_ratio, clip)
