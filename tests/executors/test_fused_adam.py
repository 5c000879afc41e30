"""Tests of the direct call of AdamW's fused kernel."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import SGD, Adam, AdamW

from headsweep.executors import fused_adam


def train_weights(create_optimizer, step, frozen_steps=()):
    torch.manual_seed(0)
    weights = [torch.randn(shape, requires_grad=True) for shape in ((5, 3), (7,), ())]
    optimizer = create_optimizer([{"params": weights[:2]}, {"params": weights[2:], "lr": 0.3}])
    for index in range(6):
        for weight in weights:
            weight.grad = None if index in frozen_steps and weight is weights[1] else torch.randn_like(weight)
        optimizer.param_groups[0]["lr"] *= 0.9
        step(optimizer)
    return [*weights, *(value for weight in weights for value in optimizer.state[weight].values())]


@settings(max_examples=30)
@given(st.sampled_from([Adam, AdamW]), st.booleans(), st.booleans(), st.booleans(), st.sets(st.integers(0, 5)))
def test_step_is_bit_identical_to_optimizer_step(cls, fused, amsgrad, maximize, frozen_steps):
    def create_optimizer(groups):
        return cls(groups, 0.1, (0.7, 0.9), 1e-3, 0.2, amsgrad, maximize=maximize, fused=fused)

    expected = train_weights(create_optimizer, lambda optimizer: optimizer.step(), frozen_steps)
    actual = train_weights(create_optimizer, fused_adam.step_optimizer, frozen_steps)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("cls", "has_hook", "expected_count"), [(AdamW, False, 1), (AdamW, True, 6), (SGD, False, 6)])
def test_only_plain_adamw_bypasses_optimizer_step(cls, has_hook, expected_count):
    def create_optimizer(groups):
        optimizer = cls(groups, 0.1, fused=True)
        if has_hook:
            optimizer.register_step_post_hook(lambda *_: None)
        return optimizer

    assert fused_adam._matches_optimizer_step()
    with patch.object(cls, "_init_group", autospec=True, side_effect=cls._init_group) as init_group:
        train_weights(create_optimizer, fused_adam.step_optimizer)
    assert init_group.call_count == 2 * expected_count
