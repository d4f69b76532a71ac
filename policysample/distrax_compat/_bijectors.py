"""The methods of every bijector, the elementwise ones, and those that are made of others."""

import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import as_count, as_float
from policysample._core.arithmetic import tanh
from policysample._core.arrays import broadcast_like, promote, round_to, upcast, upcast_half
from policysample._core.autodiff import nan_safe
from policysample._core.errors import names_errors, public, value_error
from policysample._core.types import Array, ArrayLike
from policysample._kernels.special.tanh import log_tanh_derivative
from policysample._kernels.xla.elementwise import elementwise
from policysample.distrax_compat._node import Node, aligned, as_floats, check_kind, with_rank

_Step = Callable[[ArrayLike], tuple[Array, Array]]


class Bijector(Node):
    """An invertible map of events, which knows the log-determinant of its Jacobian.

    As in distrax, a subclass defines `forward_and_log_det`, and `inverse_and_log_det` if it can.
    The methods share these arguments:

    - `x`: the input events.
    - `y`: the output events.

    Args:
        event_ndims_in: how many of the input's last axes form one event.
        event_ndims_out: the same for the output. None means `event_ndims_in`.
        is_constant_jacobian: whether the map is affine.
        is_constant_log_det: whether its log-determinant is the same at every input. None means
            `is_constant_jacobian`.
    """

    def __init__(
        self,
        event_ndims_in: int,
        event_ndims_out: int | None = None,
        is_constant_jacobian: bool = False,
        is_constant_log_det: bool | None = None,
    ) -> None:
        self.event_ndims_in = as_count("event_ndims_in", event_ndims_in)
        self.event_ndims_out = as_count(
            "event_ndims_out", event_ndims_in if event_ndims_out is None else event_ndims_out
        )
        self.is_constant_jacobian = is_constant_jacobian
        self.is_constant_log_det = is_constant_jacobian or bool(is_constant_log_det)

    def forward_and_log_det(self, x: ArrayLike) -> tuple[Array, Array]:
        """Return the outputs, and the log of the Jacobian's absolute determinant at each event."""
        raise NotImplementedError(f"{self.name} has no forward_and_log_det")

    def inverse_and_log_det(self, y: ArrayLike) -> tuple[Array, Array]:
        """Return the inputs, and the inverse map's log-determinant at each event."""
        raise NotImplementedError(f"{self.name} has no inverse_and_log_det")

    def forward(self, x: ArrayLike) -> Array:
        """Return the output events."""
        return self.forward_and_log_det(x)[0]

    def inverse(self, y: ArrayLike) -> Array:
        """Return the input events."""
        return self.inverse_and_log_det(y)[0]

    def forward_log_det_jacobian(self, x: ArrayLike) -> Array:
        """Return the map's log-determinant at each event."""
        return self.forward_and_log_det(x)[1]

    def inverse_log_det_jacobian(self, y: ArrayLike) -> Array:
        """Return the inverse map's log-determinant at each event."""
        return self.inverse_and_log_det(y)[1]

    def same_as(self, other: "Bijector") -> bool:
        """Return whether `other` is known to be the same map. A tracer equals only itself."""
        (ours, kind), (theirs, other_kind) = map(jax.tree.flatten, (self, other))
        return kind == other_kind and all(map(_known_equal, ours, theirs))  # type: ignore[operator]


def _known_equal(x: Array, y: Array) -> bool:
    traced = isinstance(x, jax.core.Tracer) or isinstance(y, jax.core.Tracer)
    return x is y or (not traced and np.array_equal(x, y))


class Tanh(Bijector):
    """The elementwise `tanh`, whose log-determinant is exact even where it saturates.

    The inverse takes -1 and 1 as half a rounding step inside, so that it is finite.

    Examples:
        >>> print(f"{Tanh().inverse(1.0):.3f}")
        9.011
    """

    _batched = ()

    def __init__(self) -> None:
        super().__init__(0)

    @public
    def forward_and_log_det(self, x: ArrayLike) -> tuple[Array, Array]:
        (x,) = as_floats(x=x)
        y, log_det = elementwise(lambda x: (tanh(x), log_tanh_derivative(x)), x)
        return y.astype(x.dtype), log_det

    @public
    def inverse_and_log_det(self, y: ArrayLike) -> tuple[Array, Array]:
        y = as_float("y", y)
        log_half_step = math.log(jnp.finfo(y.dtype).eps / 4)

        def log_gap(y: Array) -> Array:
            return jnp.where(y == -1, log_half_step, jnp.log1p(jnp.where(y == -1, 0, y)))

        below, above = log_gap(upcast(y)), log_gap(-upcast(y))
        return 0.5 * (below - above), -(below + above)


class ScalarAffine(Bijector):
    """The elementwise `scale * x + shift`. The parameters broadcast with each other and with `x`.

    Give `scale`, which may be negative but not 0, or `log_scale`. With neither, the scale is 1.
    """

    _batched = ("shift", "scale", "log_scale")

    @names_errors
    def __init__(
        self, shift: ArrayLike, scale: ArrayLike | None = None, log_scale: ArrayLike | None = None
    ) -> None:
        super().__init__(0, is_constant_jacobian=True)
        shift = as_float("shift", shift)
        if log_scale is None:
            scale = as_float("scale", 1.0 if scale is None else scale)
            self.shift, self.scale = aligned(shift=shift, scale=scale)
            self.log_scale = jnp.log(jnp.abs(upcast_half(self.scale)))
        elif scale is None:
            log_scale = as_float("log_scale", log_scale)
            self.shift, self.log_scale = aligned(shift=shift, log_scale=log_scale)
            self.scale = jnp.exp(upcast_half(self.log_scale))
        else:
            raise value_error("give at most one of scale and log_scale, got both")

    @public
    def forward_and_log_det(self, x: ArrayLike) -> tuple[Array, Array]:
        x = as_float("x", x)
        dtype = jnp.result_type(x, self.shift, self.scale)
        x, shift, scale, log_scale = self._with_input("x", x)
        y = nan_safe(jnp.multiply, scale, x) + shift
        return y.astype(dtype), broadcast_like(log_scale, y)

    @public
    def inverse_and_log_det(self, y: ArrayLike) -> tuple[Array, Array]:
        y = as_float("y", y)
        dtype = jnp.result_type(y, self.shift, self.scale)
        y, shift, scale, log_scale = self._with_input("y", y)
        x = nan_safe(jnp.divide, y - shift, scale)
        # Rounding must not take the image of [-1, 1] back outside it, where `Tanh` has no inverse.
        low, high = (round_to(shift + sign * jnp.abs(scale), dtype) for sign in (-1, 1))
        excess = jnp.where((low <= y) & (y <= high), x - jnp.clip(x, -1, 1), 0)
        return x - lax.stop_gradient(excess), broadcast_like(-log_scale, x)

    def _with_input(self, name: str, x: Array) -> list[Array]:
        arrays = as_floats(**{name: x, "shift": self.shift, "scale": self.scale})
        return promote(*arrays, with_rank(self.log_scale, arrays[0].ndim))


class Block(Bijector):
    """`bijector`, with `ndims` more axes in each event, over which its log-determinants add."""

    _batched = ("bijector",)

    @names_errors
    def __init__(self, bijector: Bijector, ndims: int) -> None:
        check_kind("bijector", bijector, Bijector)
        self.bijector, self.ndims = bijector, as_count("ndims", ndims)
        super().__init__(
            bijector.event_ndims_in + self.ndims,
            bijector.event_ndims_out + self.ndims,
            bijector.is_constant_jacobian,
            bijector.is_constant_log_det,
        )

    @property
    def name(self) -> str:
        return f"Block{self.bijector.name}"

    @names_errors
    def forward_and_log_det(self, x: ArrayLike) -> tuple[Array, Array]:
        return self._summed(self.bijector.forward_and_log_det, "x", x, self.event_ndims_in)

    @names_errors
    def inverse_and_log_det(self, y: ArrayLike) -> tuple[Array, Array]:
        return self._summed(self.bijector.inverse_and_log_det, "y", y, self.event_ndims_out)

    def _summed(self, step: _Step, name: str, value: ArrayLike, ndims: int) -> tuple[Array, Array]:
        x = as_float(name, value)
        if x.ndim < ndims:
            raise value_error(f"{name} must have at least {ndims} axes, got shape {x.shape}")
        result, log_det = step(x)
        return result, log_det.sum(tuple(range(-self.ndims, 0)))


class Chain(Bijector):
    """A composition of one or more `bijectors`. As in mathematics, the last is applied first.

    Examples:
        >>> print(Chain([ScalarAffine(shift=3.0, scale=2.0), Tanh()]).forward(0.0))
        3.0
    """

    _batched = ("bijectors",)

    @names_errors
    def __init__(self, bijectors: Sequence[Bijector]) -> None:
        self.bijectors = list(bijectors)
        if not self.bijectors:
            raise value_error("bijectors must not be empty")
        for bijector in self.bijectors:
            check_kind("each of bijectors", bijector, Bijector)
        for outer, inner in itertools.pairwise(self.bijectors):
            if outer.event_ndims_in != inner.event_ndims_out:
                raise value_error(
                    f"{outer.name} takes events of {outer.event_ndims_in} axes, but {inner.name} "
                    f"gives events of {inner.event_ndims_out}; Block adds axes"
                )
        super().__init__(
            self.bijectors[-1].event_ndims_in,
            self.bijectors[0].event_ndims_out,
            all(bijector.is_constant_jacobian for bijector in self.bijectors),
            all(bijector.is_constant_log_det for bijector in self.bijectors),
        )
        ndim = max((x.ndim for x in self._parameters() if not isinstance(x, Node)), default=0)
        self.bijectors = self._map_parameters(lambda x: with_rank(x, ndim)).bijectors

    @names_errors
    def forward_and_log_det(self, x: ArrayLike) -> tuple[Array, Array]:
        return _compose([bijector.forward_and_log_det for bijector in self.bijectors[::-1]], x)

    @names_errors
    def inverse_and_log_det(self, y: ArrayLike) -> tuple[Array, Array]:
        return _compose([bijector.inverse_and_log_det for bijector in self.bijectors], y)


def _compose(steps: list[_Step], value: ArrayLike) -> tuple[Array, Array]:
    x, total = steps[0](value)
    for step in steps[1:]:
        x, log_det = step(x)
        total = jnp.add(*aligned(total=total, log_det=log_det))
    return x, total
