"""The sweeps of the benchmark. Each metric is minimized. The search is tuned only on TUNING_TASKS."""

import os
from pathlib import Path

MODELS = Path(__file__).resolve().with_name("models.py")
TUNING_TASKS, HELD_OUT_TASKS = ("tabular", "sequence", "confhead"), ("cnn", "probe", "regressor")


def log_range(low, high):
    return {"distribution": "log_uniform_values", "min": low, "max": high}


def choice(*values):
    return {"values": list(values)}


def build_sweep(task):
    root = os.environ["HEADSWEEP_REFERENCE_DATA"]
    pusht, banking = f"{root}/pusht/pusht_lowdim.zarr", f"{root}/banking77"
    shared = {"lr": log_range(1e-4, 3e-2), "weight_decay": log_range(1e-5, 1)}
    dropout = {"dropout": {"distribution": "uniform", "min": 0.0, "max": 0.5}}
    trainer, data, metric, parameters = {
        "tabular": (
            f"{MODELS}:TabularMlp",
            pusht,
            "dev_loss",
            {"epochs": 27, "batch_size": choice(32, 64, 128, 256, 512)}
            | {"width": choice(16, 32, 64, 128, 256), "depth": choice(1, 2, 3, 4), **dropout},
        ),
        "sequence": (
            f"{MODELS}:BankingLstm",
            banking,
            "dev_loss",
            {"epochs": 9, "batch_size": choice(32, 64, 128, 256)}
            | {"width": choice(16, 32, 64, 128), "depth": choice(1, 2), **dropout},
        ),
        "confhead": (
            "confhead",
            {"path": "example", "dev_fraction": 0.25},
            "dev_ause",
            {"epochs": 9, "batch_size": choice(4, 8, 16, 32), "class_weight": log_range(1, 8)}
            | {"tau": log_range(0.02, 0.3), "widths": choice([8], [8, 8], [16, 16], [32, 32], [32, 32, 16])},
        ),
        "cnn": (
            f"{MODELS}:CifarCnn",
            f"{root}/cifar10-sample.zip",
            "dev_loss",
            {"epochs": 27, "batch_size": choice(16, 32, 64, 128)}
            | {"width": choice(4, 8, 16, 32), "depth": choice(1, 2, 3, 4), **dropout},
        ),
        "probe": (
            "probe",
            {"path": banking, "backbone": "sentence-transformers/all-MiniLM-L6-v2"},
            "dev_loss",
            {"epochs": 27, "batch_size": choice(32, 64, 128, 256, 512)}
            | {"widths": choice([], [64], [256], [512], [256, 256]), **dropout},
        ),
        "regressor": (
            "regressor",
            {"path": pusht, "observations": ["state"], "targets": ["action"], "dev_limit": 64}
            | {"history": 2, "horizon": 16},
            "dev_energy",
            {"epochs": 9, "samples_per_epoch": 4096, "batch_size": choice(32, 64, 128, 256)}
            | {"embedding_dim": choice(16, 32, 64), "num_layers": choice(1, 2), "relative": choice(True, False)}
            | {"num_attention_heads": 2, "sample_steps": 4, "p_drop_emb": 0, "p_drop_attn": 0},
        ),
    }[task]
    sweep = {"name": task, "trainer": trainer, "data": data, "metric": metric, "parameters": shared | parameters}
    return sweep | {"method": "bayes", "early_terminate": {"min_iter": 1, "eta": 3}, "precision": "fp32"}
