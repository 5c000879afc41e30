"""Trainers that wrap the components of the parity tests."""

from functools import partial

import parity_components as components

import headsweep


class ParityTrainer(headsweep.Trainer):
    class Params(headsweep.Params):
        model: str = "mlp"
        optimizer: str = "default"
        scheduler: str = "cosine"
        loss: str = "sum"
        loader: str = "default"
        clip: bool = False

    def split(self):
        components.initialize_state(self)
        return headsweep.Split(components.make_dataset(41, 0), components.make_dataset(23, 1))

    def model(self, params):
        return components.make_model(self, params)

    def optimizer(self, model, params):
        return components.make_optimizer(self, model, params, partial(super().optimizer, model, params))

    def schedule(self, params, step, steps):
        return components.compute_lr_factor(params, step, steps)

    def scheduler(self, optimizer, params, steps):
        if params.scheduler in ("cosine", "numpy", "stepped by hand"):
            return super().scheduler(optimizer, params, steps)
        return components.make_scheduler(optimizer, params, steps)

    def loss(self, model, batch, params):
        return components.compute_loss(self, model, batch, params)

    def before_step(self, model, params):
        components.clip_gradients(model, params)

    def after_step(self, model, params, step):
        components.update_state_after_step(self, model, params, step)


class ConcurrentTrainer(ParityTrainer):
    # `draws_random = False` is incorrect for some models, which the consistency checks must detect.
    draws_random = False


class CustomLoaderTrainer(ParityTrainer):
    def loader(self, dataset, params, training):
        return components.make_loader(dataset, params, training)
