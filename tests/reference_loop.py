"""A reference PyTorch loop for the behaviors in trainers/parity_components.py, independent of headsweep."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from torch.utils.data import default_collate


def load_components():
    """Execute parity_components.py in a new namespace, so that each call starts with fresh module state."""
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "trainers/parity_components.py")))


def run_reference_loop(values, weights_seed, step_seed, order):
    """Return the train loss, dev loss and learning rate of each epoch. `order(epoch)` returns example indices."""
    components, params, state = load_components(), SimpleNamespace(**values), SimpleNamespace()
    components.initialize_state(state)
    train, dev = components.make_dataset(41, 0), default_collate(list(components.make_dataset(23, 1)))
    loader = None if params.loader == "default" else components.make_loader(train, params, True)
    drop_last = params.loader == "shuffled" or params.model == "batch norm"
    steps_per_epoch = 41 // params.batch_size + (
        41 % params.batch_size > (params.model == "batch norm") and params.loader != "shuffled"
    )

    torch.manual_seed(weights_seed)
    model = components.make_model(state, params)
    if params.model == "lazy":
        model(dev[0])
    optimizer = components.make_optimizer(
        state, model, params, lambda: torch.optim.AdamW(model.parameters(), params.lr, weight_decay=0.1)
    )
    total_steps = params.epochs * steps_per_epoch
    scheduler = components.make_scheduler(optimizer, params, total_steps)
    if params.scheduler in ("cosine", "numpy"):
        scheduler = LambdaLR(optimizer, lambda step: components.compute_lr_factor(params, step, total_steps))

    def compute_loss_sum_and_count(batch):
        loss = components.compute_loss(state, model, [tensor.clone() for tensor in batch], params)
        return (loss * len(batch[0]), len(batch[0])) if isinstance(loss, torch.Tensor) else loss

    history, step = [], 0
    for epoch in range(params.epochs):
        model.train()
        if params.model == "frozen":
            model.middle.eval()
        batches = [train[indices] for indices in order(epoch + 1).split(params.batch_size)]
        # `list(loader)` would call `__len__`, which an iterable dataset does not define.
        batches = batches if loader is None else [batch for batch in loader]  # noqa: C416
        losses = []
        for index, batch in enumerate(batches):
            if drop_last and len(batch[0]) == 1:
                continue
            torch.manual_seed(step_seed(epoch * len(batches) + index))

            def compute_loss_and_gradients(batch=batch, losses=losses, loss_index=len(losses)):  # noqa: B008
                (optimizer if isinstance(optimizer, components.AccumulatingSGD) else model).zero_grad()
                total, count = compute_loss_sum_and_count(batch)
                losses[loss_index:] = losses[loss_index:] or [(total.item(), float(count))]
                (loss := total / (count or 1)).backward()
                components.clip_gradients(model, params)
                return loss

            if isinstance(optimizer, torch.optim.LBFGS):
                optimizer.step(compute_loss_and_gradients)
            else:
                compute_loss_and_gradients()
                optimizer.step()
            if scheduler and not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()
            with torch.no_grad():
                components.update_state_after_step(state, model, params, step)
            step += 1
        model.eval()
        with torch.no_grad():
            total, count = compute_loss_sum_and_count(dev)
        learning_rate = float(optimizer.param_groups[0]["lr"])
        if isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step(total / count)
            learning_rate = optimizer.param_groups[0]["lr"]
        history += [
            sum(total for total, _ in losses) / sum(count for _, count in losses),
            float(total / count),
            learning_rate,
        ]
    return history
