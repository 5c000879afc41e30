"""Downloads remote data to a node's local cache, once per node."""

import shutil
from typing import Any

from filelock import FileLock

from headsweep.core.errors import InputError, SweepError
from headsweep.core.files import cache_folder
from headsweep.core.hashing import digest
from headsweep.storage.backend import LocalFolder
from headsweep.storage.locations import open_directory


def stage_data(location: str) -> str:
    """Return a local path with the content of `location`. Workers on one node share the copy."""
    if isinstance(remote := open_directory(location), LocalFolder):
        return location
    try:
        return _copy_to_cache(remote)
    except InputError:
        raise
    except (OSError, SweepError) as error:
        raise InputError(f"Could not copy {location} to this machine: {error}") from None


def _copy_to_cache(remote: Any) -> str:
    if not (objects := remote.list_objects()):
        raise InputError(f"No object exists at {remote.location}.")
    paths = {item["Key"]: f"{remote.bucket}/{item['Key']}" for item in objects}
    # Changed objects get a new copy, so a sweep that is running keeps the data it started with.
    mtimes_ns = {item["Key"]: round(item["LastModified"].timestamp() * 1000) * 10**6 for item in objects}
    object_metadata = [(paths[item["Key"]], item["Size"], mtimes_ns[item["Key"]]) for item in objects]
    root = cache_folder("data") / digest(sorted(object_metadata))
    parent, _, name = remote.location.removeprefix("s3://").rpartition("/")
    targets = {key: root / path.removeprefix(parent).lstrip("/") for key, path in paths.items()}
    if any(".." in target.parts for target in targets.values()):
        raise InputError(f"{remote.location} has an object with '..' in its name. Rename that object.")

    def download_object(key: str) -> None:
        partial = root / f".{digest(key)}.partial"
        targets[key].parent.mkdir(parents=True, exist_ok=True)
        remote.download(key, str(partial))
        partial.replace(targets[key])

    with FileLock(f"{root}.lock"):
        missing = [item for item in objects if not targets[item["Key"]].exists()]
        required_bytes, free_bytes = sum(item["Size"] for item in missing), shutil.disk_usage(root.parent).free
        if required_bytes > free_bytes:
            raise InputError(
                f"{remote.location} needs {required_bytes / 1e9:.1f} GB in {root.parent}, which has "
                f"{free_bytes / 1e9:.1f} GB free. Enlarge the disk, or set XDG_CACHE_HOME to a larger one."
            )
        remote.map_items(download_object, [item["Key"] for item in missing])
    return str(root / name)
