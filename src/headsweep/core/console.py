"""Progress output on standard error: a progress bar on a TTY, and plain lines on any other stream."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Protocol, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from headsweep.core.redaction import sanitize_text

MIN_LINE_INTERVAL_SECONDS = 10
MAX_LOG_BYTES = 20 << 20


class HasLogPath(Protocol):
    def get_log_path(self) -> Path: ...


class Terminal:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def say(self, text: str) -> None:
        self._console.print(sanitize_text(text))

    @contextmanager
    def quiet(self, folder: HasLogPath) -> Iterator[None]:
        """Redirect all other output, including that of C libraries and child processes, to the log of `folder`."""
        with ExitStack() as stack:
            sys.stdout.flush()
            console_stream: TextIO = sys.stderr
            if console_stream is sys.__stderr__:
                encoding = sys.stderr.encoding
                console_stream = stack.enter_context(open(os.dup(2), "w", encoding=encoding, errors="replace"))
            stack.callback(setattr, self._console, "file", None)
            self._console.file = console_stream
            # The log is never closed, because logging handlers created in this context keep a reference to it.
            self._log = log = folder.get_log_path().open("a", buffering=1, errors="replace")
            for file_descriptor in (1, 2):
                saved_descriptor = os.dup(file_descriptor)
                stack.callback(os.close, saved_descriptor)
                stack.callback(os.dup2, saved_descriptor, file_descriptor)
                os.dup2(log.fileno(), file_descriptor)
            stack.enter_context(redirect_stdout(log))
            stack.enter_context(redirect_stderr(log))
            yield

    @contextmanager
    def bar(self) -> Iterator[Callable[[float, float | None, str], None]]:
        """Yield the callback `update_progress(done, total, text)`, which updates the progress bar."""
        console, last_time, last_text = self._console, -float("inf"), ""
        description = TextColumn("{task.description}", markup=False)
        columns = BarColumn(bar_width=20), TaskProgressColumn(), TimeRemainingColumn(), description
        with Progress(
            *columns,
            console=console,
            transient=True,
            speed_estimate_period=3600,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=4,
            disable=not console.is_terminal,
        ) as progress:
            task = progress.add_task("", total=None)

            def update_progress(done: float, total: float | None, text: str) -> None:
                nonlocal last_time, last_text
                progress.update(task, completed=done, total=total, description=text)
                line = f"{done / total:4.0%}  {text}" if total else text
                is_due = time.monotonic() > last_time + MIN_LINE_INTERVAL_SECONDS or done == total
                if not console.is_terminal and is_due and line != last_text:
                    last_time, last_text = time.monotonic(), line
                    self.say(line)

            yield update_progress

    def truncate_large_log(self) -> None:
        with suppress(OSError):
            if os.fstat(self._log.fileno()).st_size > MAX_LOG_BYTES:
                self._log.truncate(0)
