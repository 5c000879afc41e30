"""Functions that write small datasets and sweep files for the tests."""

from pathlib import Path

import numpy as np
import yaml

import probe_data

ROOT = Path(__file__).parent.parent
TOY = f"{ROOT}/tests/trainers/toy.py:Toy"
BEHAVIORS = ROOT / "tests/trainers/behaviors.py"
DIGITS = f"{ROOT}/examples/digits.py:Digits"


def write_sweep(directory, **content):
    directory.mkdir(parents=True, exist_ok=True)
    content = {"name": "sweep", "trainer": TOY, "data": "example", "storage": "runs"} | content
    # `Toy` fails `dev_loss` because its loss depends on `x`, and `unread_parameters` because it ignores `depth`.
    if content["trainer"].endswith(":Toy"):
        content = {"skip_checks": ["dev_loss", "unread_parameters"]} | content
    (directory / "sweep.yaml").write_text(yaml.safe_dump(content))
    return directory / "sweep.yaml"


def write_behavior_sweep(directory, name, **content):
    return write_sweep(directory, trainer=f"{BEHAVIORS}:{name}", **content)


def write_npz_images(directory, sizes=(7, 5, 6, 5), shape=(3, 12, 10)):
    """Write images whose channel 0 predicts the error. The top rows and one image per group are unlabeled."""
    rng = np.random.default_rng(0)
    for group, count in enumerate(sizes):
        (directory / f"g{group}").mkdir(parents=True)
        for index in range(count):
            inputs = rng.normal(2, 3, shape).astype(np.float32)
            error = (0.1 * np.exp((inputs[0] - 2) / 4 + rng.normal(0, 0.3, shape[1:]))).astype(np.float32)
            error[rng.random(shape[1:]) < (0.4 if index else 1)] = np.nan
            error[:5] = np.nan
            np.savez(directory / f"g{group}" / f"{index}.npz", inputs=inputs, error=error)
    return str(directory)


def write_noisy_clips(directory, groups=4, clips_per_group=7, shape=(3, 2, 5, 4)):
    """Write clips whose expected squared error is exp(-2 + x0_pred[0])."""
    rng = np.random.default_rng(0)
    for group in range(groups):
        (directory / f"g{group}").mkdir(parents=True)
        for index in range(clips_per_group):
            x0_pred = rng.uniform(-1, 1, shape).astype(np.float32)
            x0_target = x0_pred + rng.normal(size=shape) * np.exp((x0_pred[0] - 2) / 2)
            np.savez(directory / f"g{group}" / f"{index}.npz", x0_pred=x0_pred, x0_target=x0_target, sigma=rng.random())
    return str(directory)


def write_sine_episodes(path, episodes=4, steps=17, lead=1):
    rng = np.random.default_rng(0)
    lines = ["episode,state,action"]
    for episode in range(episodes):
        phase = rng.uniform(0, 6)
        lines += [
            f"{episode},{50 + 9 * np.sin(phase + t / 3):.3f},{50 + 9 * np.sin(phase + t / 3 + lead):.3f}"
            for t in range(steps)
        ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines))
    return str(path)


def make_contract_case(name, directory):
    """Return (sweep settings, parameters of a second trial, parameters that disable dropout)."""
    common_params = {"epochs": 2, "batch_size": 5, "lr": 0.01}
    if name == "probe":
        data = {
            "path": probe_data.write_csv(probe_data.make_numeric_table(41), directory / "data.csv"),
            "dev_fraction": 0.3,
        }
        other_params = {"widths": [4], "class_weight": "balanced", "label_smoothing": 0.1}
        return (
            {"trainer": name, "data": data, "parameters": common_params | {"dropout": 0.1}},
            other_params,
            {"dropout": 0},
        )
    if name == "confhead":
        data = {"path": write_npz_images(directory / "data"), "dev_fraction": 0.3}
        return (
            {"trainer": name, "data": data, "parameters": common_params | {"widths": [6, 4]}},
            {"widths": [3, 3, 3], "tau": 0.2},
            {},
        )
    if name == "uncertainty":
        data = {"path": write_noisy_clips(directory / "data"), "dev_fraction": 0.3}
        return {"trainer": name, "data": data, "parameters": common_params | {"hidden": 8}}, {"hidden": 5}, {}
    if name == "regressor":
        data = {"path": write_sine_episodes(directory / "data.csv"), "horizon": 4}
        network_params = {"num_layers": 1, "embedding_dim": 8, "num_attention_heads": 2, "sample_steps": 2, "lr": 0.003}
        other_params = {"objective": "ddpm", "relative": True, "causal_attn": True, "num_cond_layers": 1}
        return (
            {"trainer": name, "data": data, "parameters": common_params | network_params},
            other_params,
            {"p_drop_emb": 0, "p_drop_attn": 0},
        )
    return {"trainer": DIGITS, "parameters": common_params | {"samples_per_epoch": 41}}, {"hidden": 7}, {"dropout": 0}
