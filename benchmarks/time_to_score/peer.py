"""Optuna with a process on each core and one shared study. A plain loop calls the same trainer's model and loss.

python peer.py JOB.pkl SAMPLER PRUNER SEED DEADLINE

It logs to MLflow on SQLite, and prints the time and the score of each epoch.
"""

import math
import multiprocessing
import os
import pickle
import sys
import time
from pathlib import Path

import mlflow
import optuna
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage

from headsweep.data.batches import Batch
from headsweep.training.scoring import concatenate_rows, measure_batch, prepare_dev_batch

sys.path.append(str(Path(__file__).parents[1] / "search"))
from optuna_baselines import PRUNERS, SAMPLERS, suggest_value


def iterate_batches(columns, order, size):
    for indices in order.split(size):
        is_mapping = isinstance(columns, dict)
        batch = {name: x[indices] for name, x in columns.items()} if is_mapping else [x[indices] for x in columns]
        yield batch, len(indices)


def prepare_batch(trainer, batch, size, params, generator, training):
    batch, noise = trainer.prepare(batch, [params], training), trainer.noise(size, generator)
    return batch | noise if noise else batch


def train_epochs(job, params, seed):
    """Yield (train loss, dev score, model) after each epoch."""
    torch.manual_seed(seed)
    trainer, example_count = job.trainer, min(job.train_count, params.samples_per_epoch or math.inf)
    optimizer = trainer.optimizer(model := trainer.model(params), params)
    step, step_count = 0, params.epochs * math.ceil(example_count / params.batch_size)
    for _ in range(params.epochs):
        model.train()
        order, losses = torch.randperm(job.train_count)[:example_count], []
        for batch, size in iterate_batches(job.train, order, params.batch_size):
            for group in optimizer.param_groups:
                group["lr"] = params.lr * trainer.schedule(params, step, step_count)
            optimizer.zero_grad()
            batch = prepare_batch(trainer, batch, size, params, torch.default_generator, True)
            loss, *others = [trainer.loss(model, piece, params) for piece in trainer.pieces(batch)]
            if isinstance(loss, tuple):
                total, term_count = map(sum, zip(loss, *others, strict=True))
                loss = total / max(term_count, 1)
            loss.backward()
            optimizer.step()
            trainer.after_step(model, params, step)
            losses.append(loss.detach())
            step += 1
        yield torch.stack(losses).mean().item(), score_model(job, model.eval(), params), model


@torch.no_grad()
def score_model(job, model, params):
    trainer, parts = job.trainer, []
    for index, (batch, size) in enumerate(
        iterate_batches(job.dev, torch.arange(job.dev_count), trainer.dev_batch_size)
    ):
        with torch.random.fork_rng():  # The dev noise is that of headsweep, so that the scores are comparable.
            prepared = prepare_dev_batch(trainer, Batch(size, batch), index, [params], torch.device("cpu"))
        parts.append(measure_batch(trainer, model, lambda prepared=prepared: prepared, size, params))
    score = trainer.summarise(concatenate_rows(parts), params)[job.metric]
    return score if math.isfinite(score) else math.inf


def run_trials(job, study, seed, deadline):
    while time.time() < deadline:
        trial, best, state = study.ask(), math.inf, optuna.trial.TrialState.COMPLETE
        values = job.fixed | {name: suggest_value(trial, name, entry) for name, entry in job.space.items()}
        with mlflow.start_run():
            mlflow.log_params(values)
            for epoch, (loss, score, model) in enumerate(train_epochs(job, job.trainer.Params(**values), seed), 1):
                os.write(1, f"{time.time()} {score}\n".encode())
                mlflow.log_metrics({"train_loss": loss, job.metric: score}, epoch)
                if score < best or epoch == 1:
                    best = score
                    torch.save(model.state_dict(), f"best-{os.getpid()}.pt")
                trial.report(score, epoch)
                if time.time() > deadline or (epoch < job.epochs and trial.should_prune()):
                    state = optuna.trial.TrialState.PRUNED
                    break
            mlflow.log_artifact(f"best-{os.getpid()}.pt")
        study.tell(trial, best if state == optuna.trial.TrialState.COMPLETE else None, state)


def main(job_path, sampler, pruner, seed, deadline):
    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    job = pickle.loads(Path(job_path).read_bytes())
    mlflow.set_tracking_uri(f"sqlite:///{Path.cwd()}/mlflow.db")
    mlflow.set_experiment("peer")
    optuna.create_study(study_name=f"study-{seed}", storage=JournalStorage(JournalFileBackend("study.log")))

    def run_process(index):
        options = {"sampler": SAMPLERS[sampler](seed=1000 * int(seed) + index), "pruner": PRUNERS[pruner](job)}
        study = optuna.load_study(study_name=None, storage=JournalStorage(JournalFileBackend("study.log")), **options)
        run_trials(job, study, int(seed), float(deadline))

    create_process = multiprocessing.get_context("fork").Process
    processes = [create_process(target=run_process, args=[n]) for n in range(len(os.sched_getaffinity(0)))]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
