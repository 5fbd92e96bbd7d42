"""Holding back Ctrl-C while the caller's weights are partly used up.

Raised in the middle of a step, or even at its end, the interrupt would leave the caller's variables
with deleted arrays. So it arrives just after the step has returned, or at the start of the next.
"""

import _thread
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_DELAY = 0.05  # Seconds: ample for the caller to store what the step returned.
_timers: list[threading.Timer] = []


@contextlib.contextmanager
def held_back(while_: Callable[[], bool]) -> Iterator[None]:
    """An interrupt is raised as usual unless `while_()` holds when it comes."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    while _timers:
        timer = _timers.pop()
        if not timer.finished.is_set():
            timer.cancel()
            usual(signal.SIGINT, None)
    held = []

    def hold(number: int, frame: FrameType | None) -> None:
        if while_():
            held.append(number)
        else:
            usual(number, frame)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        if held:
            _timers.append(threading.Timer(_DELAY, _thread.interrupt_main))
            _timers[-1].start()
        signal.signal(signal.SIGINT, usual)
