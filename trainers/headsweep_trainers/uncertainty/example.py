"""Builds the example clips with a small denoiser that is trained on moving crops of real images."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from headsweep_trainers.arrays import import_scikit_image
from headsweep_trainers.uncertainty.head import recover_x0_flow_match, sample_sigma

TERMS = "The example's images ship with scikit-image, whose documentation gives the source and terms of each."
IMAGE_NAMES = (
    "astronaut",
    "brick",
    "camera",
    "chelsea",
    "coffee",
    "grass",
    "gravel",
    "hubble_deep_field",
    "moon",
    "rocket",
)
BANDS_PER_IMAGE = 4  # Each image is split into horizontal bands, and each band is one dataset group.
CROP_SIZE, FRAME_COUNT, PAN_STEP = 32, 2, 4  # `CROP_SIZE` and `PAN_STEP` are in pixels.
CHANNEL_COUNT = 12  # One token is 2x2 pixels with three colour channels.
CLIPS_PER_BAND = 12
SIGMA_SHIFT = 1.0
TRAINING_STEPS = 400


def build_example(directory: Path) -> None:
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        bands = _load_image_bands()
        denoiser = _train_denoiser(list(bands.values()))
        for name, band in bands.items():
            (directory / name).mkdir(parents=True)
            x0 = torch.stack([_sample_clip(band) for _ in range(CLIPS_PER_BAND)])
            with torch.no_grad():
                noisy, sigma, v_pred, _ = _run_denoiser(denoiser, x0)
            for index, x0_pred in enumerate(recover_x0_flow_match(noisy, v_pred, sigma)):
                path = directory / name / f"{index:02}.npz"
                np.savez(path, x0_target=x0[index], x0_pred=x0_pred, sigma=sigma[index])


def _load_image_bands() -> dict[str, Tensor]:
    data = import_scikit_image("data")
    bands: dict[str, Tensor] = {}
    for name in IMAGE_NAMES:
        image = torch.tensor(np.atleast_3d(getattr(data, name)())).permute(2, 0, 1).expand(3, -1, -1) / 127.5 - 1
        bands |= {f"{name}-{index}": band for index, band in enumerate(image.chunk(BANDS_PER_IMAGE, 1))}
    return bands


def _sample_clip(band: Tensor) -> Tensor:
    """Return a random (C, T, H, W) clip from `band`."""
    top, left = (int(torch.randint(size - CROP_SIZE - PAN_STEP * FRAME_COUNT, ())) for size in band.shape[1:])
    frames = [
        band[:, top : top + CROP_SIZE, left + PAN_STEP * t : left + PAN_STEP * t + CROP_SIZE]
        for t in range(FRAME_COUNT)
    ]
    return F.pixel_unshuffle(torch.stack(frames), 2).transpose(0, 1)


def _run_denoiser(denoiser: nn.Module, x0: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the noisy clips, their sigmas, and the predicted and true velocities."""
    sigma, noise = sample_sigma(len(x0), SIGMA_SHIFT), torch.randn_like(x0)
    noise_level = sigma.view(-1, 1, 1, 1, 1)
    noisy = torch.lerp(x0, noise, noise_level)
    stacked = torch.cat([noisy.flatten(1, 2), noise_level[:, 0].expand(-1, 1, *x0.shape[3:])], 1)
    return noisy, sigma, denoiser(stacked).view_as(x0), noise - x0


def _train_denoiser(bands: list[Tensor]) -> nn.Module:
    size = CHANNEL_COUNT * FRAME_COUNT
    layers = [nn.Conv2d(size + 1, 64, 3, padding=1), nn.SiLU(), nn.Conv2d(64, 64, 1), nn.SiLU()]
    denoiser = nn.Sequential(*layers, nn.Conv2d(64, size, 3, padding=1))
    optimizer = torch.optim.AdamW(denoiser.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, TRAINING_STEPS)
    for _ in range(TRAINING_STEPS):
        x0 = torch.stack([_sample_clip(bands[index]) for index in torch.randint(len(bands), (16,))])
        optimizer.zero_grad()
        F.mse_loss(*_run_denoiser(denoiser, x0)[2:]).backward()
        optimizer.step()
        schedule.step()
    return denoiser.eval()
