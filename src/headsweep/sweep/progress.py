"""The progress bar of a running sweep."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from headsweep.config.schema import MAX_TRIALS
from headsweep.core.console import Terminal
from headsweep.runtime.pack_queue import PackQueue


@contextmanager
def show_progress(terminal: Terminal, packs: PackQueue) -> Iterator[Callable[[dict[int, float]], None]]:
    """Yield a callback that takes the completed fraction of the current epoch, by pack ID."""

    def update_progress(fractions: dict[int, float]) -> None:
        search = packs.search
        # A paused trial counts as half complete: most never resume, but resumed trials train much longer.
        done = search.finished_count + search.paused_count / 2
        for pack in packs.running.values():
            for member in pack.members:
                epochs = min((len(trial.history) for trial in member.unfinished_trials), default=0)
                done += (epochs + fractions.get(pack.id, 0)) / member.params[search.epochs_key]
        total = search.total_count if search.total_count < MAX_TRIALS else None
        text = f"{search.finished_count}{f'/{total}' if total else ''} done"
        text += f", {search.paused_count} paused" if search.paused_count else ""
        if search.best:
            score = search.best.compute_score(search.objective)
            text += f", best {search.objective.metric} {score:.4g} ({search.best.id})"
        if not packs.running and packs.waiting_count:
            text += ", waiting for workers"
        update_bar(done, total, text)
        terminal.truncate_large_log()

    with terminal.bar() as update_bar:
        yield update_progress
