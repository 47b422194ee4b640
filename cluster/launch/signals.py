"""Ctrl-C, SIGTERM and a closed terminal all stop the command in the same way: by unwinding it.

Once it serves, the first SIGTERM is only noted, so that requests can finish before that.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def until_interrupted() -> Iterator[None]:
    raise_on_stop_signals()
    try:
        yield
    except KeyboardInterrupt:
        pass
    except SystemExit as stop:
        # Ray handles SIGTERM itself while it starts.
        if stop.code != signal.SIGTERM:
            raise


def raise_on_stop_signals() -> None:
    for number in STOP_SIGNALS:
        if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # Under nohup.
            signal.signal(number, signal.default_int_handler)


def note_first_sigterm() -> Callable[[], bool]:
    """Returns whether it has come. A second one stops the command as before."""
    signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, signal.default_int_handler))
    return lambda: signal.getsignal(signal.SIGTERM) is signal.default_int_handler


def ignore_stop_signals() -> None:
    """For the clean-up, which an impatient second Ctrl-C must not cut short."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
