"""Detection of an environment whose step or reset does not return, however long its episodes take."""

import faulthandler
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from evoctl.errors import EvoctlError, InputError

_TIMEOUT_VARIABLE = "EVOCTL_HANG_SECONDS"
_DEFAULT_TIMEOUT = 60.0
_MAX_TIMEOUT = 1_000_000
# The timeout is counted in polls, not in wall time, so that a suspended process does not time out.
_POLLS_PER_TIMEOUT = 4
_STDERR = 2


class StepTimeoutError(EvoctlError):
    pass


def get_step_timeout() -> float:
    """Return the timeout of one step or reset in seconds, from the environment variable or its default."""
    text = os.environ.get(_TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT)
    try:
        timeout = float(text)
    except ValueError:
        timeout = math.nan
    if not 0 < timeout <= _MAX_TIMEOUT:
        raise InputError(
            f"{_TIMEOUT_VARIABLE} must be a number of seconds above 0 and up to {_MAX_TIMEOUT:,}, not {text!r}."
        )
    return timeout


class Watchdog:
    """Raises StepTimeoutError in the watched code once `heartbeat_count` has not changed for `timeout` seconds.

    That takes a POSIX signal, which native code may ignore. With `may_exit`, the process then exits a little later.
    """

    def __init__(self, timeout: float, *, may_exit: bool = False) -> None:
        self.heartbeat_count = 0
        self._timeout = timeout
        self._may_exit = may_exit
        self._lock = threading.Lock()
        self._is_watching = False
        self._can_signal = False
        self._has_thread = False

    @contextmanager
    def watch(self, task_name: str) -> Iterator[None]:
        """Watch the code in the context. `task_name` is for the error message."""

        def raise_timeout(*_: object) -> None:
            raise StepTimeoutError(
                f"The task {task_name} hung: one step or reset took over {self._timeout:g} s. "
                f"If it is only slow, set {_TIMEOUT_VARIABLE} to a longer time."
            )

        can_signal = hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread()
        previous_handler = signal.signal(signal.SIGALRM, raise_timeout) if can_signal else None
        try:
            self._start(can_signal)
            yield
        finally:
            with self._lock:
                self._is_watching = False
            if can_signal:
                signal.signal(signal.SIGALRM, previous_handler or signal.SIG_DFL)

    def _start(self, can_signal: bool) -> None:
        """Start the polling thread unless it is still running: a new one for each work item would cost 1 ms."""
        with self._lock:
            self.heartbeat_count += 1
            self._is_watching = True
            self._can_signal = can_signal
            if not self._has_thread:
                self._postpone_exit()
                threading.Thread(target=self._poll, daemon=True).start()
                self._has_thread = True

    def _poll(self) -> None:
        last_count = self.heartbeat_count
        idle_poll_count = 0
        while True:
            time.sleep(self._timeout / _POLLS_PER_TIMEOUT)
            with self._lock:
                if not self._is_watching:
                    self._has_thread = False
                    return self._cancel_exit()
                if self.heartbeat_count != last_count:
                    last_count = self.heartbeat_count
                    idle_poll_count = 0
                    self._postpone_exit()
                elif (idle_poll_count := idle_poll_count + 1) >= _POLLS_PER_TIMEOUT and self._can_signal:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)

    def _postpone_exit(self) -> None:
        if self._may_exit:  # faulthandler's timer needs no GIL, and prints the traceback of the blocked code
            faulthandler.dump_traceback_later(1.5 * self._timeout, exit=True, file=_STDERR)

    def _cancel_exit(self) -> None:
        if self._may_exit:
            faulthandler.cancel_dump_traceback_later()
