import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file

from headsweep_trainers.regressor import CondTransformerRegressor, GenCondRegressor, dropout, load_policy
from headsweep_trainers.regressor.objectives import DIFFUSION_STEPS, OBJECTIVES
from headsweep_trainers.regressor.series import Series, read_series
from headsweep_trainers.regressor.settings import Data
from headsweep_trainers.regressor.windows import Windows
from in_process import train_trials
from samples import write_sine_episodes, write_sweep

SMALL_MODEL_KWARGS = {"in_dim": 2, "out_dim": 3, "cond_dim": 5, "in_horizon": 6, "cond_horizon": 4}
SMALL_MODEL_KWARGS |= {"num_layers": 1, "num_attention_heads": 2, "embedding_dim": 16}


@pytest.mark.parametrize("name", ["plain", "causal", "encoder", "short"])
def test_output_matches_reference_implementation(reference, name):
    path = reference / "regressor" / f"{name}.safetensors"
    stored = load_file(path)
    metadata = {k: json.loads(v) for k, v in safe_open(path, "pt").metadata().items() if k in ("kwargs", "decayed")}
    model = CondTransformerRegressor(**metadata["kwargs"]).eval()
    model.load_state_dict({k.removeprefix("state."): v for k, v in stored.items() if k.startswith("state.")})
    torch.testing.assert_close(model(stored["X"], stored["opt_step"], stored["Z"]), stored["V"], rtol=0, atol=1e-5)
    names = {weight: name for name, weight in model.named_parameters()}
    decayed, undecayed = model.configure_optimizers().param_groups
    assert sorted(names[weight] for weight in decayed["params"]) == sorted(metadata["decayed"])
    assert (decayed["weight_decay"], undecayed["weight_decay"], undecayed["betas"]) == (1e-3, 0, (0.9, 0.95))
    assert len(decayed["params"]) + len(undecayed["params"]) == len(names)


def test_default_model_has_61m_parameters():
    with torch.device("meta"):
        model = CondTransformerRegressor(2, 2, 5, 16, 2)
    assert isinstance(model, GenCondRegressor)
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6) == 61


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("layers", [0, 1])
def test_causal_attention_ignores_future_steps_and_accepts_short_inputs(layers, norm_first):
    model = CondTransformerRegressor(
        **SMALL_MODEL_KWARGS, causal_attn=True, num_cond_layers=layers, norm_first=norm_first
    ).eval()
    x, z = torch.randn(3, 6, 2), torch.randn(3, 4, 5)
    torch.testing.assert_close(model(x, 7, z)[:, :2], model(x[:, :2], 7, z[:, :2]))
    assert model.bfloat16()(x.bfloat16(), torch.tensor([1, 2, 3]), z.bfloat16()).isfinite().all()


def test_invalid_dimensions_raise_value_error():
    with pytest.raises(ValueError, match="must be even"):
        CondTransformerRegressor(**SMALL_MODEL_KWARGS | {"embedding_dim": 15, "num_attention_heads": 3})
    with pytest.raises(ValueError, match="at most 6"):
        CondTransformerRegressor(**SMALL_MODEL_KWARGS)(torch.zeros(1, 7, 2), 0, torch.zeros(1, 4, 5))


@pytest.mark.parametrize("name", OBJECTIVES)
def test_sampling_with_exact_network_reproduces_data(name):
    objective, x0 = OBJECTIVES[name], torch.randn(1, 4, 2)

    def predict_exact_target(x, step):
        time, zero = torch.tensor([(step + 1e-3 * (name == "ddpm")) / DIFFUSION_STEPS]), torch.zeros_like(x0)
        noise = (x - objective.add_noise(x0, zero, time)[0]) / objective.add_noise(zero, zero + 1, time)[0]
        return objective.add_noise(x0, noise, time)[2]

    torch.testing.assert_close(
        objective.sample(predict_exact_target, torch.randn(1, 4, 2), 7, x0 - 9, x0 + 9), x0, atol=1e-3, rtol=0
    )


@given(st.lists(st.integers(8, 20), min_size=2, max_size=6), st.integers(1, 3), st.integers(1, 4))
def test_windows_do_not_cross_episode_or_split_boundaries(lengths, history, horizon):
    timestamps = np.concatenate([1000 * episode + np.arange(length) for episode, length in enumerate(lengths)])[:, None]
    series = Series(
        {"a": timestamps, "b": timestamps}, ["a"], ["b", "a"], np.cumsum(lengths), list(range(len(lengths))), []
    )
    windows = Windows(series, Data(path="", history=history, horizon=horizon))
    train_steps, dev_steps, dev_episodes = windows.split_steps()
    assert len(train_steps + dev_steps) == sum(length - history - horizon + 1 for length in lengths)
    for step in train_steps + dev_steps:
        window, current_time = windows[step], timestamps[step, 0]
        assert window["observations"][:, 0].tolist() == list(range(current_time - history + 1, current_time + 1))
        assert window["targets"].tolist() == [[t, t + 1] for t in range(current_time, current_time + horizon)]
        assert (current_time // 1000 in dev_episodes) == (step in dev_steps)
    assert Windows(series, Data(path="", anchors=[0, 0])).resolve_anchors() == [0, 0]


def test_single_series_is_split_chronologically():
    data = Data(path="example", history=24, horizon=8)
    train_steps, dev_steps, _ = Windows(read_series(data), data).split_steps()
    assert max(train_steps) + 8 < min(dev_steps) - 23


def test_push_t_dataset_loads(reference):
    series = read_series(Data(path=str(reference / "pusht/pusht_lowdim.zarr"), observations=["State", "keypoint"]))
    assert {name: array.shape for name, array in series.columns.items()} == {
        "state": (25650, 5),
        "keypoint": (25650, 18),
        "action": (25650, 2),
    }
    assert len(series.episode_ends) == 206


@pytest.mark.parametrize("change", [{}, {"objective": "ddpm", "relative": True}])
@pytest.mark.extended
def test_checkpoint_samples_are_denormalized(tmp_path, change):
    data = {"path": write_sine_episodes(tmp_path / "waves.csv", 8, 60, lead=0), "horizon": 1, "history": 1}
    network = {"num_layers": 1, "embedding_dim": 32, "num_attention_heads": 2, "p_drop_emb": 0, "p_drop_attn": 0}
    parameters = network | {"epochs": 3, "batch_size": 8, "lr": 0.005, "num_cond_layers": 1}
    ((directory, _),) = train_trials(
        write_sweep(tmp_path, trainer="regressor", data=data, parameters=parameters), [change | {"epochs": 12}]
    )
    observations, expected = np.array([[57.0]]), [57]
    samples = load_policy(directory).sample(observations, 16, torch.Generator().manual_seed(0))
    assert samples.shape == (16, 1, 1)
    assert samples.mean(0)[:, 0].tolist() == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("causal", [False, True])
def test_cpu_dropout_layers_match_pytorch(causal):
    model = CondTransformerRegressor(
        **SMALL_MODEL_KWARGS, p_drop_emb=1e-9, p_drop_attn=1e-9, causal_attn=causal, num_cond_layers=1
    )
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    inputs = (torch.randn(3, 6, 2), 7, torch.randn(3, 4, 5))
    expected = model(*inputs)
    (masks := dropout.install_dropout(model)).set_seed(0)
    before = torch.get_rng_state()
    torch.testing.assert_close(model(*inputs), expected, atol=1e-4, rtol=1e-4)
    assert before.equal(torch.get_rng_state())
    dropped = masks.apply_dropout(torch.ones(100_001), 0.25)
    assert ((dropped == 0).float().mean().item(), dropped.mean().item()) == pytest.approx((0.25, 1), abs=0.01)
