"""The methods of every bijector."""

import jax
import numpy as np

from policysample._core.arguments import as_count
from policysample._core.types import Array, ArrayLike
from policysample.distrax_compat._node import Node


class Bijector(Node):
    """An invertible map of events, which knows the log-determinant of its Jacobian.

    As in distrax, a subclass defines `forward_and_log_det`, and `inverse_and_log_det` if it can.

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
        """Apply the map, and compute the log of its Jacobian's absolute determinant.

        Args:
            x: the input events.

        Returns:
            The output events, and one log-determinant for each.
        """
        raise NotImplementedError(f"{self.name} has no forward_and_log_det")

    def inverse_and_log_det(self, y: ArrayLike) -> tuple[Array, Array]:
        """Apply the inverse map, and compute the log of its Jacobian's absolute determinant.

        Args:
            y: the output events.

        Returns:
            The input events, and one log-determinant for each.
        """
        raise NotImplementedError(f"{self.name} has no inverse_and_log_det")

    def forward(self, x: ArrayLike) -> Array:
        """Apply the map.

        Args:
            x: the input events.

        Returns:
            The output events.
        """
        return self.forward_and_log_det(x)[0]

    def inverse(self, y: ArrayLike) -> Array:
        """Apply the inverse map.

        Args:
            y: the output events.

        Returns:
            The input events.
        """
        return self.inverse_and_log_det(y)[0]

    def forward_log_det_jacobian(self, x: ArrayLike) -> Array:
        """The log of the absolute determinant of the map's Jacobian.

        Args:
            x: the input events.

        Returns:
            One number for each event.
        """
        return self.forward_and_log_det(x)[1]

    def inverse_log_det_jacobian(self, y: ArrayLike) -> Array:
        """The log of the absolute determinant of the inverse map's Jacobian.

        Args:
            y: the output events.

        Returns:
            One number for each event.
        """
        return self.inverse_and_log_det(y)[1]

    def same_as(self, other: "Bijector") -> bool:
        """Whether two bijectors are known to be one map.

        Args:
            other: another bijector.

        Returns:
            True if their kinds and parameters are equal. A traced parameter equals only itself.
        """
        (ours, kind), (theirs, other_kind) = jax.tree.flatten(self), jax.tree.flatten(other)
        return kind == other_kind and all(map(_known_equal, ours, theirs))  # type: ignore[operator]


def _known_equal(x: Array, y: Array) -> bool:
    traced = isinstance(x, jax.core.Tracer) or isinstance(y, jax.core.Tracer)
    return x is y or (not traced and np.array_equal(x, y))
