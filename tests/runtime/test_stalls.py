"""Tests that the watchdog logs stalled trials and workers, and aborts them after a timeout."""

import pytest

from commands import read_results, run_cli, run_with_time_budget
from headsweep.runtime.watchdog import Stall, Watchdog
from headsweep.training.protocol import Heartbeat
from samples import write_sweep

pytestmark = pytest.mark.extended

# `fault_step` 14 is in epoch 2, so the dry run does not trigger the fault.
LATE_FAULT_PARAMETERS = {"epochs": 3, "batch_size": 2, "fault_step": 14}


def simulate_watchdog(get_heartbeats, seconds, past_budget=False):
    """Return (messages, detection time, stall). `get_heartbeats(second)` returns that second's heartbeats."""
    watchdog, messages = Watchdog(600, 1), []
    for second in range(seconds):
        for heartbeat in get_heartbeats(second):
            watchdog.record_heartbeat(heartbeat)
        watchdog.advance_clock(1)
        messages += filter(None, [watchdog.poll_wait_message()])
        if stall := watchdog.detect_failure(True, past_budget):
            return messages, second + 1, stall
    return messages, None, None


def test_timeout_is_measured_from_the_last_progress():
    assert simulate_watchdog(lambda second: [Heartbeat(1, 0, "a", second // 599, ("slow",))], 5000)[2] is None
    messages, second, stall = simulate_watchdog(
        lambda second: [Heartbeat(1, 0, "a", min(second, 1000), ("stuck",))], 5000
    )
    assert (second, stall.hung_trial_ids) == (1600, ("stuck",))
    assert messages == [f"Waiting for the trial stuck: no progress for {n} s." for n in (60, 120, 240, 480)]


def test_unresponsive_worker_is_reported_instead_of_its_trial():
    stall = simulate_watchdog(
        lambda second: [Heartbeat(1, 0, "a", 0, ()), *[Heartbeat(1, 1, "b", 0, ("sound",))] * (second < 9)], 999
    )[2]
    assert "the unresponsive worker on b" in stall


def test_stalled_epoch_past_the_budget_is_aborted_without_failing_a_trial():
    assert simulate_watchdog(lambda _: [Heartbeat(1, 0, "a", 0, ("stuck",))], 999, past_budget=True)[1:] == (
        30,
        Stall((), ""),
    )


@pytest.mark.parametrize(
    ("timeout", "reporting_rank_count", "limit"), [(600, 0, 600), (600, 1, 600), (4, 0, 90), (4, 2, None)]
)
def test_startup_timeout_begins_after_placement(timeout, reporting_rank_count, limit):
    watchdog, stall_times = Watchdog(timeout, 2), []
    for second in range(3000):
        if second == 2000:
            watchdog.record_placement()
        for rank in range(reporting_rank_count * (second > 2000)):
            watchdog.record_heartbeat(Heartbeat(1, rank, "a", 0, ()))
        watchdog.advance_clock(1)
        stall_times += [second + 1 - 2000] if watchdog.detect_failure(False, False) else []
    assert next(iter(stall_times), None) == limit


def test_system_suspend_is_not_a_stall():
    watchdog = Watchdog(600, 1)
    watchdog.record_heartbeat(Heartbeat(1, 0, "a", 0, ("sound",)))
    watchdog.advance_clock(3600)
    assert watchdog.detect_failure(True, False) is None


def test_trial_that_hangs_on_one_rank_fails_and_its_pack_continues(tmp_path):
    """Test a hang in a two-worker group. tests/faults.py covers only single-worker hangs."""
    fault = "hang on rank 1"
    parameters = LATE_FAULT_PARAMETERS | {"fault": {"values": ["none", fault]}}
    path = write_sweep(tmp_path, parameters=parameters, stall_timeout="4s", resources={"workers": 2, "groups": 1})
    errors = run_cli("run", path).stderr
    rows = {row["params"]["fault"]: row for row in read_results(path)}
    assert [(rows[name]["status"], rows[name]["epochs"]) for name in ("none", fault)] == [
        ("completed", 3),
        ("failed", 1),
    ]
    assert f"Waiting for the trial {rows[fault]['trial']}" in errors and "stall_timeout" in rows[fault]["error"]


def test_time_budget_terminates_hung_sweep(tmp_path):
    path = write_sweep(tmp_path, parameters=LATE_FAULT_PARAMETERS | {"fault": "hang"})
    assert "`time_budget` is exhausted" in run_with_time_budget(path).stderr
    assert [(row["status"], row["epochs"]) for row in read_results(path)] == [("unfinished", 1)]
