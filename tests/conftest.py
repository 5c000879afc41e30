import os
import signal
from pathlib import Path

import pytest
from huggingface_hub import constants
from hypothesis import HealthCheck, settings

from in_process import start_ranks

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """Isolate the tests from the user's cache, tracking server and cluster."""
    # Set HF_HUB_CACHE before XDG_CACHE_HOME changes, so that the models from `make models` remain available.
    os.environ |= {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS", "HEADSWEEP_STORAGE"):
        os.environ.pop(name, None)


@pytest.fixture(scope="session", autouse=True)
def _default_sigint_handler():
    """Restore the default SIGINT handler. A shell starts background jobs with SIG_IGN, which subprocesses inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module")
def two_ranks():
    with start_ranks(2) as train:
        yield train


@pytest.fixture(scope="session")
def reference():
    if not os.environ.get("HEADSWEEP_REFERENCE_DATA"):
        pytest.skip("HEADSWEEP_REFERENCE_DATA is not set to the reference data directory.")
    return Path(os.environ["HEADSWEEP_REFERENCE_DATA"])
