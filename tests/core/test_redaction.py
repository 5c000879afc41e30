"""Tests that passwords are redacted and that control characters in user text are escaped."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commands import run_cli
from headsweep.core.redaction import sanitize_text
from headsweep.tracking.location import split_credentials
from in_process import train_trials
from samples import write_behavior_sweep, write_sweep


@given(st.text("ab1@/:#?&=", min_size=1))
def test_password_is_passed_to_the_server_and_redacted_from_messages(password):
    uri = f"https://user:x{password}@host:5000/mlflow"
    assert sanitize_text(f"See {uri} now") == "See https://host:5000/mlflow now"
    assert split_credentials(uri) == (
        "https://host:5000/mlflow",
        {"MLFLOW_TRACKING_USERNAME": "user", "MLFLOW_TRACKING_PASSWORD": f"x{password}"},
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", "--set", "tracking_uri=[http://user:hunter2@127.0.0.1]"],
        ["check", "--set", "tracking_url=http://user:hunter2@127.0.0.1"],
        ["submit", "--address", "http://127.0.0.1:1", "--set", "tracking_uri=http://user:hunter2@127.0.0.1"],
    ],
)
def test_validation_error_redacts_password(tmp_path, arguments):
    errors = run_cli(*arguments, write_sweep(tmp_path), code=2).stderr
    assert "tracking_ur" in errors and "hunter2" not in errors


def test_control_codes_in_an_exception_are_escaped(tmp_path):
    ((_, result),) = train_trials(write_behavior_sweep(tmp_path, "ControlCodeError"), [{}])
    assert r"\x1b[2J" in result.error and "\x1b" not in result.error
