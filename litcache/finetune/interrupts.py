"""Holding back Ctrl-C and SIGTERM until training has saved its state."""

import os
import signal
import threading
import time
from typing import Any

import torch
from lightning_fabric import Fabric

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 1.0  # a launcher may pass on a Ctrl-C that the terminal has already sent
_NOTICE = b"\nStopping once this step is finished and saved. Ctrl-C now stops at once, without saving.\n"


class DeferredSignals:
    """Inside this context a signal is only noted, and `deliver` passes it to the handler that was there before.

    A signal that acted at once could leave the optimiser half way through its update, or one process in a collective
    that the others have left.
    """

    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self._handlers: dict[int, Any] = {}
        self._pending = 0
        self._pending_since = 0.0

    def __enter__(self) -> "DeferredSignals":
        self._install()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._restore()
        if self._pending and error_type is None:
            signal.raise_signal(self._pending)

    def is_pending(self) -> bool:
        """Whether any process has had a signal. Every process must ask, and all then treat it as their own."""
        number = self._pending
        if self._fabric.world_size > 1:
            own = torch.tensor(number, device=self._fabric.device)
            highest: Any = self._fabric.all_reduce(own, reduce_op="max")
            number = int(highest)
        if number and not self._pending:
            self._pending = number
            self._pending_since = time.monotonic()  # the same Ctrl-C may still be on its way to this process
        return number != 0

    def deliver(self) -> None:
        """Usually raises KeyboardInterrupt or ends the process. It returns if the program's own handler does."""
        number = self._pending
        self._pending = 0
        self._restore()
        signal.raise_signal(number)
        self._install()

    def _install(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # only that one may set handlers
            return
        for number in _SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # None: set outside Python
                self._handlers[number] = signal.signal(number, self._note)

    def _restore(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def _note(self, number: int, _frame: object) -> None:
        if not self._pending:
            self._pending = number
            self._pending_since = time.monotonic()
            if self._fabric.is_global_zero:
                os.write(2, _NOTICE)  # sys.stderr must not be entered again in the middle of a write
        elif number == signal.SIGINT and time.monotonic() > self._pending_since + _ECHO_SECONDS:
            raise KeyboardInterrupt
