"""Holding back the signals that stop a process, until it is safe to stop."""

import signal
import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar

_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_Result = TypeVar("_Result")


class Interrupted(KeyboardInterrupt):
    """A signal asked the run to stop. The argument is its number."""


class StopSignals:
    """Ctrl-C, a scheduler's SIGTERM and a closed terminal stop a run, but never while it writes.

    Inside this context, a signal is held until a call of `interruptible`.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self._is_interruptible = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other may set a handler.
            for number in _SIGNALS:
                # `nohup` ignores SIGHUP, and None is a handler that Python could not put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def interruptible(self, work: Callable[..., _Result], *args: Any) -> _Result:
        """`work(*args)`, or `Interrupted` if a signal came before it or comes during it."""
        self._is_interruptible = True
        try:
            self._stop_if_asked()
            result = work(*args)
        finally:
            self._is_interruptible = False
        self._stop_if_asked()  # Python drops an exception that is raised in a finalizer.
        return result

    def _receive(self, number: int, _: object) -> None:
        self._received = self._received or number
        if self._is_interruptible:
            self._stop_if_asked()

    def _stop_if_asked(self) -> None:
        if self._received:
            self._is_interruptible = False
            raise Interrupted(self._received)
