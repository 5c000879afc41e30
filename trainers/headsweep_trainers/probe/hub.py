"""Finds a backbone's files and revision, without importing transformers."""

import os
from importlib.util import find_spec

from headsweep import InputError
from headsweep.toolkit import fingerprint, visible_files


def find_revision(backbone: str, requested_revision: str | None) -> str:
    """Return the commit of `backbone`, or the hash of a directory's files. A cached model needs no network access."""
    if not find_spec("transformers"):
        raise InputError('data.backbone: transformers is not installed. In the checkout, run: pip install ".[probe]"')
    if os.path.isdir(backbone):
        if not os.path.isfile(f"{backbone}/config.json"):
            raise InputError(f"data.backbone: {backbone} has no config.json. Write it with `save_pretrained`.")
        actual_revision = fingerprint(backbone, visible_files(backbone))
        if requested_revision and actual_revision != requested_revision:
            raise InputError(f"data.backbone: the files in {backbone} do not match the revision {requested_revision}.")
        return actual_revision
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        config = try_to_load_from_cache(backbone, "config.json", revision=requested_revision)
        if not isinstance(config, str):
            config = hf_hub_download(backbone, "config.json", revision=requested_revision)
    except Exception as error:  # The hub, its client and the network raise different exception types.
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"data.backbone: {backbone} is not a directory, and its download failed: {cause}") from None
    return os.path.basename(os.path.dirname(config))
