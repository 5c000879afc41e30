"""Switching a model between train mode and eval mode."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from torch import nn


def set_train_mode(model: nn.Module, find_gradient_paths: Callable[[], Collection[str]]) -> None:
    """Call `model.train()`, except on frozen submodules that were explicitly put in eval mode or get no gradient.

    `find_gradient_paths` returns the names of the modules that a gradient passes through, and is called lazily.
    """
    preserved = [
        (module, module.training)
        for name, submodule, is_explicit_eval in find_frozen_submodules(model)
        if is_explicit_eval or name not in find_gradient_paths()
        for module in submodule.modules()
    ]
    model.train()
    for module, training in preserved:
        module.training = training


def find_frozen_submodules(
    module: nn.Module, name: str = "", is_parent_training: bool = False
) -> Iterator[tuple[str, nn.Module, bool]]:
    """Yield (name, submodule, is_explicit_eval) for each outermost frozen submodule that is in eval mode."""
    weights = [] if module.training else list(module.parameters())
    has_buffers = is_parent_training and not module.training and next(module.buffers(), None) is not None
    if (weights or has_buffers) and not any(weight.requires_grad for weight in weights):
        # `from_pretrained` returns a model in eval mode, so eval mode is not explicit for a class with that method.
        has_statistics = any(getattr(submodule, "track_running_stats", False) for submodule in module.modules())
        yield name, module, is_parent_training and (has_statistics or not hasattr(type(module), "from_pretrained"))
    else:
        for child_name, child in module.named_children():
            yield from find_frozen_submodules(child, f"{name}.{child_name}".lstrip("."), module.training)


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    previous_modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(previous_modes[0][1])  # An overridden `train` may do more than set flags.
        for module, training in previous_modes:
            module.training = training
