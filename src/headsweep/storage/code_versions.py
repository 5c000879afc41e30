"""The versions of a trainer's code that a sweep has run. Each accepted edit adds a version and overwrites none."""

from collections.abc import Iterable
from contextlib import suppress

from headsweep.core.errors import SweepError
from headsweep.core.hashing import digest
from headsweep.core.records import Epoch, Trial
from headsweep.source.trainer_source import COPY_MARKER, PARENT_PLACEHOLDER, TrainerSource, compute_semantic_hash
from headsweep.storage.backend import Directory
from headsweep.storage.manifest import Manifest
from headsweep.storage.sweep_store import SweepFolder


def get_directory_name(version: int) -> str:
    return "trainer" if version == 1 else f"trainer-{version}"


def get_code_version(epoch: Epoch) -> int:
    return epoch.get("code", 1)


def format_code_versions(trials: Iterable[Trial]) -> str:
    """Return the code versions that trained `trials`, such as `1+2`."""
    return "+".join(map(str, sorted({get_code_version(epoch) for trial in trials for epoch in trial.history})))


def load_stored_source(sweep_directory: SweepFolder, manifest: Manifest, version: int) -> TrainerSource:
    """Load the source of code version `version`.

    A file that was not stored because it may contain a secret is read from its original path, if its hash is unchanged.
    """
    lists, directory = manifest.code, sweep_directory.files / get_directory_name(version)
    names, records = lists[min(version, len(lists)) - 1], _read_records(sweep_directory, version)
    original = TrainerSource("", manifest.sweep.trainer.rpartition("/")[0])
    contents, withheld = {name: directory.read(name) for name in (*names, *records)}, {}
    for name, record in records.items():
        if contents[name] is None:
            withheld[name] = record.get("secret") or "it may contain a secret"
            with suppress(OSError):
                content = original.get_file_path(name).read_bytes()
                contents[name] = content if compute_semantic_hash(name, content) == record["hash"] else None
    files = {name: contents[name] or b"" for name in names if contents[name] is not None or name not in withheld}
    extras = {name: content for name, content in contents.items() if name not in names and content is not None}
    return TrainerSource(manifest.identity.trainer, original.directory if names else None, files, extras, withheld)


def read_extra_hashes(sweep_directory: SweepFolder, version: int) -> dict[str, str]:
    """Return the hash of each local file that code version `version` used at run time, by file name."""
    return {name: record["hash"] for name, record in _read_records(sweep_directory, version).items()}


def _read_records(sweep_directory: SweepFolder, version: int) -> dict[str, dict[str, str]]:
    records = _get_records_directory(sweep_directory, version)
    return {record["name"]: record for record in map(records.read_json, records.list_names()) if record}


def record_extra_file(
    sweep_directory: SweepFolder, version: int, source: TrainerSource, name: str, content: bytes
) -> None:
    """Store the local file `name` and its hash, or raise SweepError if `content` differs from the stored hash.

    For a file that may contain a secret, only the hash is stored.
    """
    records, key = _get_records_directory(sweep_directory, version), f"{digest(name)}.json"
    if (record := records.read_json(key)) is None:
        if not (secret := source.find_secret(name, content)):
            code_directory = sweep_directory.files / get_directory_name(version)
            code_directory.write(name, content)
            code_directory.write(COPY_MARKER, b"")
        records.write_json(key, {"name": name, "hash": compute_semantic_hash(name, content), "secret": secret})
    elif record["hash"] != compute_semantic_hash(name, content):
        raise SweepError(
            f"{name.replace(PARENT_PLACEHOLDER, '..')}, which the trainer reads, has changed since the sweep started. "
            "Scores from the changed file were discarded. Revert it, or rerun with --accept-changes."
        )


def remove_extra_records(sweep_directory: SweepFolder, version: int) -> None:
    for name in (records := _get_records_directory(sweep_directory, version)).list_names():
        records.remove(name)


def _get_records_directory(sweep_directory: SweepFolder, version: int) -> Directory:
    return sweep_directory.files / "local-files" / str(version)


def store_source(sweep_directory: SweepFolder, manifest: Manifest, source: TrainerSource, new: bool) -> None:
    """Store `source` as a new code version if `new` is true, or else overwrite the latest, equivalent version.

    The caller must save the updated `manifest`.
    """
    manifest.code = [*manifest.code[: None if new else -1], list(source.files)]
    target = sweep_directory.files / get_directory_name(version := len(manifest.code))
    for name in source.secret_files:  # An earlier format version may have stored the secret file.
        target.remove(name)
    for name, text in source.files.items():
        if name in source.secret_files:
            record_extra_file(sweep_directory, version, source, name, text)
        elif target.read(name) != text:
            target.write(name, text)
