import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import headsweep
from headsweep import InputError
from headsweep_trainers import uncertainty as u
from headsweep_trainers.uncertainty.clips import ClipDataset
from in_process import train_trials
from samples import write_noisy_clips, write_sweep


def test_output_matches_reference_implementation(reference):
    stored = load_file(reference / "uncertainty/head.safetensors")
    head = u.UncertaintyHead(16)
    head.load_state_dict({k.removeprefix("state."): v for k, v in stored.items() if k.startswith("state.")})
    actual = {"x0_pred": u.recover_x0_flow_match(stored["noisy_target"], stored["v_pred"], stored["sigma"])}
    actual |= {"um": head(actual["x0_pred"]), "mse_map": u.per_token_mse_map(actual["x0_pred"], stored["x0_target"])}
    actual["loss"] = u.retrieval_uncertainty_loss(actual["um"], actual["mse_map"])
    for name, value in actual.items():
        torch.testing.assert_close(value, stored[name], rtol=1e-5, atol=1e-5)


def test_initial_output_is_zero_and_sigma_is_broadcast():
    ones = torch.ones(2, 3, 1, 2, 2)
    assert u.UncertaintyHead(3)(ones.bfloat16()).equal(torch.zeros(2, 1, 1, 2, 2))
    assert u.recover_x0_flow_match(ones, ones, torch.tensor([0.25, 1])).flatten(1).std(1).tolist() == [0, 0]


def test_reweighting_is_normalised_and_detached():
    um = torch.tensor([-10.0, 0, 10], requires_grad=True)
    loss = u.reweighted_loss(torch.full((3,), 2.0, requires_grad=True), um)
    loss.backward()
    assert (loss.item(), um.grad) == (pytest.approx(2), None)


def test_training_recovers_ground_truth_noise_level(tmp_path):
    path = write_sweep(
        tmp_path, trainer="uncertainty", data=write_noisy_clips(tmp_path / "data", 4, 20, (3, 2, 16, 16))
    )
    ((directory, outcome),) = train_trials(path, [{"epochs": 20, "lr": 0.02, "hidden": 16}])
    x = torch.rand(1, 3, 4, 8, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1
    assert (u.load_head(directory)(x)[:, 0] - (x[:, 0] - 2)).abs().mean() < 0.03
    last_epoch = outcome.history[-1]
    assert last_epoch["dev_nll"] < last_epoch["dev_nll_constant"] - 0.1
    # `sigma` is independent of the error in this dataset, so `dev_nll_sigma` equals `dev_nll_constant`.
    assert last_epoch["dev_nll_sigma"] == pytest.approx(last_epoch["dev_nll_constant"], abs=0.02)


def test_both_data_formats_load_equal_clips(tmp_path):
    x0, noisy, v = torch.randn(3, 1, 2, 1, 3, 3)
    u.save_clips(tmp_path, ["a"], x0, noisy, v, torch.tensor([0.4]))
    (tmp_path / "b").mkdir()
    np.savez(tmp_path / "b/0.npz", x0_target=x0[0], noisy_target=noisy[0], v_pred=v[0], sigma=0.4)
    clips = ClipDataset(str(tmp_path))
    torch.testing.assert_close(clips[0], clips[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [({"sigma": 800}, "from 0 to 1"), ({"x0_pred": np.zeros(3)}, "x0_pred has shape"), ({}, "needs x0_pred")],
)
def test_invalid_clip_error_names_the_file(tmp_path, change, message):
    for group in "ab":
        (tmp_path / "data" / group).mkdir(parents=True)
        np.savez(tmp_path / "data" / group / "bad.npz", x0_target=np.zeros((2, 1, 3, 3)), **change)
    with pytest.raises(InputError, match=rf"bad\.npz.*{message}"):
        headsweep.check(write_sweep(tmp_path, trainer="uncertainty", data="data"))
