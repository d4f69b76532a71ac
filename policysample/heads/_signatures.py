"""The signatures of a head's public functions, as editors and type checkers see them."""

from typing import Protocol, TypeVar

from policysample._core.types import Array, ArrayLike, ShapeLike
from policysample.random import Key

_Params = TypeVar("_Params", contravariant=True)
_Size = TypeVar("_Size", contravariant=True)
_Result = TypeVar("_Result", covariant=True)


class Draw(Protocol[_Params, _Result]):
    def __call__(
        self, key: Key, params: _Params, *, shape: ShapeLike = (), offset: int | Array = 0
    ) -> _Result: ...


class DrawFromLogits(Protocol[_Result]):
    def __call__(
        self, key: Key, logits: ArrayLike, *, shape: ShapeLike = (), offset: int | Array = 0
    ) -> _Result: ...


class LogProb(Protocol[_Params]):
    def __call__(self, params: _Params, action: ArrayLike) -> Array: ...


class LogProbOfLogits(Protocol):
    def __call__(self, logits: ArrayLike, action: ArrayLike) -> Array: ...


class Statistic(Protocol[_Params]):
    def __call__(self, params: _Params) -> Array: ...


class StatisticOfLogits(Protocol):
    def __call__(self, logits: ArrayLike) -> Array: ...


class Divergence(Protocol[_Params]):
    def __call__(self, p: _Params, q: _Params) -> Array: ...


class OutputSize(Protocol[_Size]):
    def __call__(self, size: _Size) -> int: ...


class FromOutput(Protocol[_Size, _Result]):
    def __call__(self, flat: ArrayLike, size: _Size) -> _Result: ...


class FromOutputAndBounds(Protocol[_Size, _Result]):
    def __call__(
        self,
        flat: ArrayLike,
        size: _Size,
        *,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
    ) -> _Result: ...
