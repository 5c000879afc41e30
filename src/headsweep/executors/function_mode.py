"""A torch function mode that also intercepts the Python code of a backward pass, such as hooks and custom functions."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class StepMode(TorchFunctionMode, ABC):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.backward and all(value is None or value is False for value in kwargs.values()):
            # PyTorch disables a mode while it handles a call, so `self` is entered again for the backward pass. Passing
            # a gradient edge instead of a tensor prevents a recursive dispatch to this method.
            edge, gradient = torch.autograd.graph.get_gradient_edge(args[0]), torch.ones_like(args[0])
            with self:
                return torch.autograd.backward(edge, gradient)
        return self.handle_call(function, getattr(function, "__name__", ""), args, kwargs)

    @abstractmethod
    def handle_call(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any: ...
