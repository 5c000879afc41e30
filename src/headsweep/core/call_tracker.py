"""Training progress of this process, which the watchdog uses to distinguish a slow trial from a hung one."""


class CallTracker:
    def __init__(self) -> None:
        self.running: set[str] = set()
        """The ids of the trials whose trainer code is running."""
        self.calls = 0
        """The number of calls to trainer code that have returned."""


call_tracker = CallTracker()
