"""The `headsweep prepare confhead` command."""

import os
from pathlib import Path
from typing import Annotated

import typer

from headsweep.toolkit import Interrupted
from headsweep_trainers.confhead.depth_model import MODEL_BY_CHANNEL_COUNT


def prepare(
    nuscenes: Annotated[Path, typer.Option(help="The directory that contains v1.0-* and samples/.")],
    out: Annotated[Path, typer.Option(help="The cache directory to build or resume.")],
    version: str = "v1.0-trainval",
    model: Annotated[str, typer.Option(help="A hub name, a directory, or file.py:factory.")] = MODEL_BY_CHANNEL_COUNT[
        64
    ],
    temporal: Annotated[bool, typer.Option(help="Run the model on four neighbouring frames too.")] = True,
    radar_sweeps: Annotated[int, typer.Option(min=0, max=50)] = 5,
    splits: Annotated[Path | None, typer.Option(help="JSON or YAML with the scene names of each tag.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="The number of images per forward pass.")] = 4,
) -> None:
    """Build a confhead cache from raw nuScenes, with a frozen Depth Anything V2."""
    from headsweep_trainers.confhead.nuscenes.cache_builder import build_cache

    if ".py:" in model or os.path.isdir(os.path.expanduser(model)):
        model = os.path.abspath(os.path.expanduser(model))
    root, cache = (path.expanduser().absolute() for path in (nuscenes, out))
    try:
        print(build_cache(root, version, cache, model, temporal, radar_sweeps, splits, batch_size))
    except KeyboardInterrupt:
        raise Interrupted(f"Stopped building {cache}. Run the same command again to resume.") from None
