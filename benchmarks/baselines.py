"""Baseline tools, each of which logs its parameters and one metric per epoch to MLflow on SQLite.

python baselines.py train|tune|optuna|cores JOB.json
"""

import json
import math
import multiprocessing
import os
import sys
from functools import partial
from pathlib import Path

TRACKING_URI = f"sqlite:///{Path.cwd()}/mlflow.db"


def run_tuner(function, job, **tune_options):
    import ray
    from ray import tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback

    ray.init(address="local", include_dashboard=False)
    results = tune.Tuner(
        function,
        param_space={"lr": tune.grid_search(job["space"]["lr"]["values"]), "epochs": job["fixed"]["epochs"]},
        tune_config=tune.TuneConfig(**tune_options),
        run_config=tune.RunConfig(
            storage_path=f"{Path.cwd()}/ray",
            verbose=0,
            callbacks=[MLflowLoggerCallback(TRACKING_URI, experiment_name="peer")],
        ),
    ).fit()
    assert not results.errors, results.errors


def run_train_in_tune(job):
    """Run a TorchTrainer in each Tune trial, with a 0.05 s health check interval and no checkpoints."""
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.05"
    storage = f"{Path.cwd()}/train"

    def run_trial(config):
        import ray.train
        import ray.tune
        from ray.train.torch import TorchTrainer
        from ray.tune.integration.ray_train import TuneReportCallback

        def run_train_loop(config):
            for epoch in range(config["epochs"]):
                ray.train.report({"dev_loss": config["lr"] / (epoch + 1)})

        name = f"train-{ray.tune.get_context().get_trial_id()}"
        run_config = ray.train.RunConfig(name=name, storage_path=storage, callbacks=[TuneReportCallback()])
        TorchTrainer(run_train_loop, train_loop_config=config, run_config=run_config).fit()

    import ray.tune

    # The trial itself reserves no CPU, so that every core can run a Train worker.
    trainable = ray.tune.with_resources(run_trial, {"node:__internal_head__": 0.001})
    run_tuner(trainable, job, max_concurrent_trials=os.cpu_count())


def run_tune_only(job):
    def run_trial(config):
        import ray.tune

        for epoch in range(config["epochs"]):
            ray.tune.report({"dev_loss": config["lr"] / (epoch + 1)})

    run_tuner(run_trial, job, reuse_actors=True)


def build_user_trainer(job):
    """Return a training function for user_models.py. Batching by indexing is faster than a DataLoader."""
    import plain_loop
    import torch
    import user_models

    trainer, device = getattr(user_models, job["trainer"])(None), job.get("device", "cpu")
    torch.manual_seed(0)
    split = trainer.split()

    def make_loader(dataset, size, shuffle):
        if not hasattr(dataset, "tensors"):
            return plain_loop.make_data_loader(dataset, size, shuffle)
        return plain_loop.DeviceBatchLoader([tensor.to(device) for tensor in dataset.tensors], size, shuffle)

    def train_epochs(params):
        train, dev = make_loader(split.train, params["batch_size"], True), make_loader(split.dev, 256, False)
        return plain_loop.train_epochs(plain_loop.UserModel(trainer, params), params, train, dev, device)

    return train_epochs


def build_probe_trainer(job):
    import plain_loop
    import torch

    train, dev = torch.load(job["train"]), torch.load(job["dev"])

    def train_epochs(params):
        model = plain_loop.Probe(params, train[0].shape[1], int(train[1].max()) + 1)
        batches = (
            plain_loop.DeviceBatchLoader(train, params["batch_size"], True),
            plain_loop.DeviceBatchLoader(dev, 1024, False),
        )
        return plain_loop.train_epochs(model, params, *batches)

    return train_epochs


def build_plain_trainer(job):
    """Return a function that maps a trial's parameters to an iterator of epoch results."""
    import plain_loop
    import torch
    from slow_disk import simulate_slow_read

    bf16 = job["bf16"]

    def load_dataset(split_name):
        if job["kind"] == "regressor":
            return torch.utils.data.TensorDataset(*torch.load(job[split_name]))
        names = ["x0_pred", "x0_target"] if job["kind"] == "uncertainty" else ["inputs", "error"]
        if job["kind"] == "slow":
            return plain_loop.NpzFiles(job[split_name], names, simulate_slow_read)
        return list(plain_loop.NpzFiles(job[split_name], names))  # The dataset fits in memory.

    train, dev = load_dataset("train"), load_dataset("dev")
    if job["kind"] == "regressor":
        model_class, model_argument = plain_loop.Regressor, [tensor.shape for tensor in train[0]]
    elif job["kind"] == "uncertainty":
        model_class, model_argument = plain_loop.Uncertainty, len(train[0][0])
    else:
        model_class, model_argument = plain_loop.Confhead, plain_loop.Confhead.compute_statistics(train)

    def train_epochs(params):
        worker_count = int(job["kind"] == "slow")
        batches = plain_loop.make_data_loader(train, params["batch_size"], True, worker_count)
        torch.manual_seed(0)
        dev_batches = plain_loop.make_data_loader(dev, min(params["batch_size"], 32), False, worker_count)
        return plain_loop.train_epochs(model_class(params, model_argument), params, batches, dev_batches, bf16=bf16)

    if "device" not in job:
        return train_epochs
    torch.backends.cudnn.benchmark = True
    device_columns = [plain_loop.DeviceBatchLoader.load_columns(part, job["device"]) for part in (train, dev)]

    def train_epochs_on_device(params):
        batches = plain_loop.DeviceBatchLoader(device_columns[0], params["batch_size"], True)
        dev_batches = plain_loop.DeviceBatchLoader(device_columns[1], 32, False)
        model = model_class(params, model_argument)
        return plain_loop.train_epochs(model, params, batches, dev_batches, job["device"], bf16, job["compiled"])

    return train_epochs_on_device


def suggest_value(trial, name, entry):
    return entry["values"][trial.suggest_categorical(name, range(len(entry["values"])))]


def run_optuna(job, processes=1):
    """Run `job` and upload each trial's best checkpoint. The learning rates are split over `processes` processes."""
    import mlflow
    import optuna
    import torch

    if processes > 1:
        torch.set_num_threads(1)
    epochs = {"users": build_user_trainer, "probe": build_probe_trainer}.get(job["kind"], build_plain_trainer)(job)
    mlflow.set_tracking_uri(TRACKING_URI)
    mlflow.set_experiment("peer")

    def evaluate_trial(trial):
        params = job["fixed"] | {name: suggest_value(trial, name, entry) for name, entry in job["space"].items()}
        best = math.inf
        with mlflow.start_run():
            mlflow.log_params(params)
            for epoch, (loss, score, model) in enumerate(epochs(params), 1):
                mlflow.log_metrics({"train_loss": loss, "dev": score}, epoch)
                if score < best:
                    best = score
                    torch.save(model.state_dict(), f"best-{os.getpid()}.pt")
            mlflow.log_artifact(f"best-{os.getpid()}.pt")
        return best

    def run_study(process_index):
        grid = {name: range(len(entry["values"])) for name, entry in job["space"].items()}
        grid["lr"] = grid["lr"][process_index::processes]
        optuna.create_study(sampler=optuna.samplers.GridSampler(grid)).optimize(evaluate_trial)

    child_processes = [
        multiprocessing.get_context("fork").Process(target=run_study, args=[n]) for n in range(1, processes)
    ]
    for process in child_processes:
        process.start()
    run_study(0)
    for process in child_processes:
        process.join()
        assert process.exitcode == 0


if __name__ == "__main__":
    run_optuna_per_core = partial(run_optuna, processes=len(os.sched_getaffinity(0)))
    baselines = {"train": run_train_in_tune, "tune": run_tune_only, "optuna": run_optuna, "cores": run_optuna_per_core}
    baselines[sys.argv[1]](json.loads(Path(sys.argv[2]).read_text()))
