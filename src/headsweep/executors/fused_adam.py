"""Calls the kernel of a fused AdamW directly. On a small model, `optimizer.step` takes several times as long as it."""

from functools import cache

import torch
from torch.optim import AdamW, Optimizer

from headsweep.executors.adam_pack import is_plain_adam

_ONE = torch.ones(())  # Adding a Python number to the step counts would create a tensor for each weight.


def step_optimizer(optimizer: Optimizer) -> None:
    """Do what `optimizer.step()` does, for weights on the CPU."""
    if not (_is_plain_adamw(optimizer) and _matches_optimizer_step() and _try_direct_step(optimizer)):
        optimizer.step()


def _is_plain_adamw(optimizer: Optimizer) -> bool:
    return type(optimizer) is AdamW and is_plain_adam(optimizer) and not hasattr(optimizer, "grad_scale")


def _try_direct_step(optimizer: Optimizer) -> bool:
    """Update the weights and return True, or change nothing and return False if `optimizer` is not supported."""
    updates = []
    for group in optimizer.param_groups:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        states = [optimizer.state.get(weight, {}) for weight in weights]
        is_supported = group["fused"] and group["decoupled_weight_decay"] and not group["amsgrad"]
        if not (is_supported and weights and all(states) and all(x.dtype is torch.float32 for x in weights)):
            return False
        updates.append((group, weights, states))
    with torch.no_grad():
        for group, weights, states in updates:
            first_moments, second_moments, steps = (
                [state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step")
            )
            torch._foreach_add_(steps, [_ONE] * len(steps))
            beta1, beta2 = group["betas"]
            options = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
            gradients = [weight.grad for weight in weights]
            torch._fused_adamw_(
                weights, gradients, first_moments, second_moments, [], steps, beta1=beta1, beta2=beta2, **options
            )
    return True


@cache
def _matches_optimizer_step() -> bool:
    """Return whether the private kernel of this PyTorch version reproduces `optimizer.step` bit for bit."""
    weights = [torch.linspace(-1, 1, 37, device="cpu", dtype=torch.float32) for _ in range(2)]
    optimizers = [AdamW([weight], 0.1, (0.8, 0.9), 0.01, 0.3, fused=True) for weight in weights]
    for weight, optimizer in zip(weights, optimizers, strict=True):
        weight.grad = weight.cos()
        optimizer.step()
        weight.grad = weight.sin()
    optimizers[0].step()
    try:
        return _try_direct_step(optimizers[1]) and torch.equal(*weights)
    except Exception:
        return False
