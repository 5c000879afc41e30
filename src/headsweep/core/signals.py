"""Signal handlers that raise KeyboardInterrupt on SIGINT, SIGTERM and SIGHUP."""

import signal
import threading

signal_received = threading.Event()
"""The event that is set when a signal arrives.

KeyboardInterrupt alone is unreliable: Ray may suppress it, or raise a different error for the same signal.
"""


def install_signal_handlers() -> None:
    def handle_signal(*_: object) -> None:
        signal_received.set()
        raise KeyboardInterrupt

    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # For example, nohup ignores SIGHUP.
            signal.signal(signal_number, handle_signal)
