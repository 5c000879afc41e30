"""A linear regression trainer with configurable fault injection."""

import os
import signal
import time
from typing import Literal

import torch
import torch.distributed as dist
from toy_data import make_linear_dataset

import headsweep


class Toy(headsweep.Trainer):
    class Params(headsweep.Params):
        x: float = 0
        kind: Literal["a", "b"] = "a"
        depth: int = 1
        widths: list[int] = [1]
        label: str = ""
        pause: float = 0
        fault: Literal[
            "none", "raise", "raise on rank 1", "nan", "memory", "kill", "build", "hang", "hang on rank 1"
        ] = "none"
        fault_step: int = 0

    class Data(headsweep.Data):
        jitter: bool = False
        hang_marker: str = ""
        """The path of a marker file. The first trial that finds it deletes it and hangs."""

    metrics = {"dev_loss": headsweep.Metric(), "dev_score": headsweep.Metric("maximize")}

    def split(self):
        return headsweep.Split(make_linear_dataset(24), make_linear_dataset(7))

    def model(self, params):
        if params.fault == "build":
            raise ValueError("injected model construction failure")
        model = torch.nn.Sequential(torch.nn.Dropout(0.1 * (params.kind == "b")), torch.nn.Linear(1, 1))
        model.register_buffer("steps", torch.zeros(()))
        return model

    def prepare(self, batch, pack, training):
        return [batch[0], batch[1] + 0.01 * torch.randn_like(batch[1])] if self.data.jitter else batch

    def loss(self, model, batch, params):
        total = (model(batch[0]) - batch[1]).square().sum() + len(batch[0]) * params.x**2
        if model.training:
            time.sleep(params.pause)
            if self.data.hang_marker and os.path.exists(self.data.hang_marker):
                os.remove(self.data.hang_marker)
                self._inject_fault("hang")
            if model.steps >= params.fault_step:
                total = total * self._inject_fault(params.fault)
        return total, len(batch[0])

    def after_step(self, model, params, step):
        model.steps += 1

    def measure(self, model, batch, params):
        return {"dev_score": -(model(batch[0]) - batch[1]).abs()[:, 0] - abs(params.x)}

    def _inject_fault(self, fault):
        if fault == "raise" or (fault == "raise on rank 1" and dist.get_rank() == 1):
            raise ValueError("an injected fault")
        if fault == "hang" or (fault == "hang on rank 1" and dist.get_rank() == 1):
            time.sleep(1e6)
        if fault == "memory":
            torch.empty(1 << 50)
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.nan if fault == "nan" else 1
