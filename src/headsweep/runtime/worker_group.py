"""A long-lived Ray Train worker group."""

from functools import partial
from typing import Any

from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from headsweep.runtime.environment import HIDDEN_GPUS, WORKER_SETTINGS
from headsweep.runtime.launcher import Launcher
from headsweep.runtime.layout import WorkerLayout
from headsweep.runtime.ray_connection import RayConnection
from headsweep.runtime.watchdog import Watchdog
from headsweep.runtime.worker_start import NoRendezvousConfig, start_worker
from headsweep.training.protocol import RunContext

try:
    from headsweep.runtime.ray_compat.train_launcher import DirectLauncher
except ImportError:  # This version of Ray has moved its private classes.
    DirectLauncher = Launcher  # type: ignore[misc, assignment]


class WorkerGroup:
    def __init__(self, layout: WorkerLayout, run: RunContext, cluster: RayConnection, queue: Any) -> None:
        self.number, self.joined = run.group, False
        self.layout = layout
        self.pack: int | None = None
        self.watchdog = Watchdog(run.stall_timeout, layout.workers)
        rendezvous = f"{cluster.scratch}/group-{run.group}" if cluster.local else None
        resources = {"CPU": layout.cpus} | ({"GPU": layout.gpus} if layout.gpus else {})
        scaling = ScalingConfig(num_workers=layout.workers, use_gpu=layout.gpus > 0, resources_per_worker=resources)
        environment = {"env_vars": WORKER_SETTINGS | ({} if layout.gpus else HIDDEN_GPUS)}
        trainer = TorchTrainer(
            partial(start_worker, run_context=run, layout=layout, queue=queue, rendezvous=rendezvous),
            train_loop_config={},
            torch_config=NoRendezvousConfig(),
            scaling_config=scaling,
            run_config=RunConfig(f"group-{run.group}", f"{cluster.scratch}/train", worker_runtime_env=environment),
        )
        self.launcher = DirectLauncher(trainer)
