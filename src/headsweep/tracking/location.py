"""The location of a sweep's MLflow store. This module does not import MLflow."""

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from headsweep.config.sweep_file import is_uri
from headsweep.core.errors import InputError
from headsweep.core.files import cache_folder
from headsweep.core.hashing import digest

SQLITE_URI_PREFIX = "sqlite:///"

MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    # MLflow's retries block a call for minutes. The mirror retries from the sweep directory instead.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


def get_local_database_path(storage: str) -> Path:
    """Return the database path, which is in the cache if SQLite cannot write to `storage`."""
    if is_uri(storage) or (os.path.isdir(storage) and not os.access(storage, os.W_OK)):
        return cache_folder("mlflow") / digest(storage.rstrip("/")) / "mlflow.db"
    return Path(storage, "mlflow.db")


def get_local_store_uri(storage: str) -> str:
    return to_sqlite_uri(get_local_database_path(storage))


def get_artifact_root(database: Path) -> Path:
    return database.parent / "mlartifacts"


def resolve_tracking_uri(storage: str, configured: str | None) -> str:
    uri = configured or os.environ.get("MLFLOW_TRACKING_URI") or get_local_store_uri(storage)
    if re.match(r"[\w+]+://[^/:@]*:\d+/.*@", uri):
        raise InputError("tracking_uri: ambiguous port or password. Encode a password's / as %2F, a path's @ as %40.")
    return uri


def to_sqlite_uri(path: Path) -> str:
    return SQLITE_URI_PREFIX + re.sub(r"[%?]", lambda match: quote(match[0]), str(path))


def parse_sqlite_path(uri: str) -> Path | None:
    return Path(unquote(uri.removeprefix(SQLITE_URI_PREFIX))).absolute() if uri.startswith(SQLITE_URI_PREFIX) else None


def to_mlflow_key(name: str) -> str:
    """Convert `name` to a valid MLflow key, which has a restricted character set and is unambiguous as a path."""
    parts = re.sub(r"[^\w\-. /]", "_", name.replace("@", "_at_"))[:250].split("/")
    return "/".join(part if part.strip(".") and not part.startswith("..") else "_" for part in parts)


def split_credentials(uri: str) -> tuple[str, dict[str, str]]:
    """Return (URI, environment variables). The credentials of an HTTP `uri` are moved into the variables.

    MLflow includes an HTTP URI in its error messages, which would expose the password.
    """
    if not (match := re.fullmatch(r"([\w+]+://)([^/:]*):(.*)@([^@]*)", uri, re.DOTALL)):
        return uri, {}
    scheme, user, password, address = match[1], unquote(match[2]), unquote(match[3]), match[4]
    if not scheme.startswith("http"):
        return f"{scheme}{quote(user, safe='')}:{quote(password, safe='')}@{address}", {}
    return scheme + address, {"MLFLOW_TRACKING_USERNAME": user, "MLFLOW_TRACKING_PASSWORD": password}
