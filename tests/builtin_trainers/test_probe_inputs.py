"""Tests of the probe trainer's handling of ambiguous input files, and of each backbone's native pooling."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

import headsweep
import probe_data
from commands import load_mlflow_model
from headsweep import InputError
from headsweep.config.sweep_file import load_sweep_file
from headsweep.sweep.plan import create_plan
from headsweep_trainers.probe import load_probe
from headsweep_trainers.probe.backbone import Backbone
from headsweep_trainers.probe.images import find_pixel_range, open_image
from in_process import train_and_store_sweep
from samples import write_sweep

TRANSFORMER_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
IMAGE_SIZES = TRANSFORMER_SIZES | {"image_size": 16, "patch_size": 8}


def write_probe_sweep(directory, parameters=None, **data):
    return write_sweep(directory, trainer="probe", data=data, parameters={"epochs": 1} | (parameters or {}))


def create_probe_plan(directory, **data):
    return create_plan(load_sweep_file(write_probe_sweep(directory, **data)))


@pytest.mark.parametrize("width", [1, 3])
def test_duplicates_of_narrow_rows_stay_in_one_split(tmp_path, width):
    table = probe_data.make_numeric_table(30).iloc[:, 3 - width :]
    split = create_probe_plan(tmp_path, path=probe_data.write_csv(pd.concat([table] * 4), tmp_path / "data.csv")).split
    train_rows, dev_rows = (set((part.tensors[0] % 30).tolist()) for part in (split.train, split.dev))
    assert dev_rows and train_rows.isdisjoint(dev_rows) and len(split.train) + len(split.dev) == 120


def test_repeated_category_combinations_are_not_duplicates(tmp_path):
    table = probe_data.make_numeric_table(200)
    table[["a", "b", "c"]] = (table[["a", "b", "c"]] > 0).astype(int)
    plan = create_probe_plan(tmp_path, path=probe_data.write_csv(table, tmp_path / "data.csv"))
    assert (
        len(table.iloc[plan.split.train.tensors[0].tolist(), :3].drop_duplicates()) == 8 and len(plan.split.dev) == 20
    )


def test_labels_that_differ_in_case_require_label_case(tmp_path):
    path = probe_data.write_csv(
        probe_data.make_numeric_table(60).assign(label=["Co", "CO", "Fe"] * 20), tmp_path / "data.csv"
    )
    with pytest.raises(InputError, match=r"data\.label_case: the labels CO and Co"):
        create_probe_plan(tmp_path, path=path)
    distinct = create_probe_plan(tmp_path, path=path, label_case="distinct").trainer
    assert (distinct.classes, distinct.get_prepared_data().targets[:3].tolist()) == (["CO", "Co", "Fe"], [1, 0, 2])
    assert create_probe_plan(tmp_path, path=path, label_case="merge").trainer.classes == ["CO", "Fe"]


def test_directories_that_differ_in_case_or_name_splits_are_rejected(tmp_path):
    backbone = probe_data.save_image_backbone(tmp_path / "vit")
    probe_data.write_images(data := tmp_path / "data", 3)
    (data / "blue").rename(data / "Red")
    with pytest.raises(InputError, match="the labels Red and red"):
        create_probe_plan(tmp_path, path=str(data), backbone=backbone)
    (data / "Red").rename(data / "train")
    assert create_probe_plan(tmp_path, path=str(data), backbone=backbone).trainer.classes == ["green", "red", "train"]
    (data / "red").rename(data / "test")
    with pytest.raises(InputError, match="test and train are splits"):
        create_probe_plan(tmp_path, path=str(data), backbone=backbone)


@pytest.mark.parametrize("closing_row", [None, 7, 20])
def test_unbalanced_quote_preserves_all_rows(tmp_path, closing_row):
    backbone = probe_data.save_text_backbone(tmp_path / "bert")
    rows = [f"{index % 2}|saw {index}" for index in range(30)]
    rows[3] = '1|"never again'
    rows[closing_row or 0] += '"' * bool(closing_row)
    text = "\n".join(["label|text", *rows])
    (tmp_path / "data.tsv").write_text(text.replace("|", "\t"))
    texts = create_probe_plan(tmp_path, path="data.tsv", backbone=backbone).trainer.get_prepared_data().examples.inputs
    assert texts == [row[2:] for row in rows]
    (tmp_path / "data.csv").write_text(text.replace("|", ","))
    with pytest.raises(InputError, match="quotation mark in line 5"):
        create_probe_plan(tmp_path, path="data.csv", backbone=backbone)


@pytest.mark.parametrize("separator", [",", "\t"])
def test_quoted_newlines_are_preserved_in_cell(tmp_path, separator):
    table = probe_data.make_text_table(20)
    table.loc[2, "text"] = 'saw,\n"axe", drill\n\npear'
    path = probe_data.write_csv(table, tmp_path / "data.csv", sep=separator)
    trainer = create_probe_plan(tmp_path, path=path, backbone=probe_data.save_text_backbone(tmp_path / "bert")).trainer
    assert trainer.get_prepared_data().examples.inputs == table.text.tolist()


def test_empty_row_between_inputs_is_rejected_with_line_number(tmp_path):
    train_and_store_sweep(
        path := write_probe_sweep(
            tmp_path, path=probe_data.write_csv(probe_data.make_numeric_table(), tmp_path / "data.csv")
        ),
        [{}],
    )
    (tmp_path / "new.csv").write_text("a,b,c\n1,2,3\n\n4,5,6\n,,\n")
    assert headsweep.predict(path, tmp_path / "new.csv", tmp_path / "first.npy") == 2
    (tmp_path / "new.csv").write_text("a,b,c\n1,2,3\n,,\n4,5,6\n")
    with pytest.raises(InputError, match="line 3: the row is empty"):
        headsweep.predict(path, tmp_path / "new.csv", tmp_path / "second.npy")


@pytest.mark.parametrize(
    ("dtype", "maximum", "name"), [("float32", 1, "a.tif"), ("int32", 255, "a.tif"), ("uint16", 4095, "a.png")]
)
def test_high_bit_depth_images_are_scaled_by_data_range(tmp_path, dtype, maximum, name):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    Image.fromarray((ramp * maximum).astype(dtype)).save(path := str(tmp_path / name))
    np.testing.assert_allclose(np.asarray(open_image(path, find_pixel_range([path])))[..., 0], ramp * 255, atol=2.1)


def test_pil_image_input_matches_path_input(tmp_path):
    for index in range(8):
        (directory := tmp_path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        exif = Image.Exif()
        exif[0x0112] = 6  # EXIF orientation 6 is a 90-degree rotation.
        pixels = np.random.default_rng(index).integers(0, 4096, (16, 16), "uint16")
        Image.fromarray(pixels).save(file := directory / f"{index}.png", exif=exif)
    sweep = write_probe_sweep(
        tmp_path, {"lr": 0.1}, path="data", backbone=probe_data.save_image_backbone(tmp_path / "vit")
    )
    train_and_store_sweep(sweep, [{}])
    probe = load_probe(headsweep.results(sweep).dir[0])
    pixels = probe.backbone.read([Image.open(file), str(file)])["pixel_values"]
    assert torch.equal(*pixels) and pixels.max() > 0.9
    assert torch.equal(probe.predict(Image.open(file)), probe.predict(str(file)))


@pytest.mark.parametrize(
    ("model", "select"),
    [
        (
            lambda: transformers.SwinModel(
                transformers.SwinConfig(image_size=16, embed_dim=8, depths=[1], num_heads=[1], window_size=2)
            ),
            lambda output: output.pooler_output,
        ),
        (
            lambda: transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**IMAGE_SIZES)),
            lambda x: x.pooler_output,
        ),
        (
            lambda: transformers.IJepaModel(transformers.IJepaConfig(**IMAGE_SIZES)),
            lambda x: x.last_hidden_state.mean(1),
        ),
        (lambda: transformers.ViTModel(transformers.ViTConfig(**IMAGE_SIZES)), lambda x: x.last_hidden_state[:, 0]),
        (
            lambda: transformers.ViTMAEModel(transformers.ViTMAEConfig(**IMAGE_SIZES)),
            lambda x: x.last_hidden_state[:, 0],
        ),
    ],
    ids=["swin", "siglip", "ijepa", "vit", "mae"],
)
def test_image_summary_matches_model_pooling(tmp_path, model, select):
    (model := model().eval()).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path)
    model.config.mask_ratio, pixels = 0.0, torch.randn(2, 3, 16, 16)
    pooled = Backbone(str(tmp_path), "", "image", 0, False, rules=2).compute_pooled_outputs(pixels)
    torch.testing.assert_close(pooled["1/cls"], select(model(pixels)), atol=1e-4, rtol=1e-4)


def test_decoder_summary_is_the_last_token(tmp_path):
    probe_data.save_text_backbone(tmp_path)
    model = transformers.GPT2Model(transformers.GPT2Config(vocab_size=11, n_embd=16, n_layer=1, n_head=2)).eval()
    model.save_pretrained(tmp_path)
    backbone, texts = Backbone(str(tmp_path), "", "text", 16, False, rules=2), ["apple", "saw pear plum"]
    expected = [model(backbone.read([text])["input_ids"]).last_hidden_state[0, -1] for text in texts]
    torch.testing.assert_close(backbone(texts)["1/cls"], torch.stack(expected), atol=1e-4, rtol=1e-4)


def test_mlflow_model_accepts_list_of_texts(tmp_path, monkeypatch):
    data = probe_data.write_csv(table := probe_data.make_text_table(), tmp_path / "data.csv")
    sweep = train_and_store_sweep(
        path := write_probe_sweep(tmp_path, path=data, backbone=probe_data.save_text_backbone(tmp_path / "bert")), [{}]
    )
    model = load_mlflow_model(sweep, monkeypatch)
    expected = load_probe(headsweep.results(path).dir[0]).predict(table.text)
    for inputs in (table.text.tolist(), table, table[["text"]], table.text):
        np.testing.assert_allclose(model.predict(inputs), expected, atol=1e-6)


def test_compare_rejects_sweeps_with_different_dev_rows(tmp_path):
    (tmp_path / "line.py").write_text(
        "import torch, headsweep\n"
        "class Line(headsweep.Trainer):\n"
        "    def split(self):\n"
        "        y = torch.arange(20.0)[:, None].roll(0, 0)\n"
        "        data = torch.utils.data.TensorDataset(y / 1, y)\n"
        "        return headsweep.Split(*(torch.utils.data.Subset(data, range(n, 20, 2)) for n in (0, 1)))\n"
        "    def model(self, params): return torch.nn.Linear(1, 1)\n"
        "    def loss(self, model, batch, params): return (model(batch[0]) - batch[1]).square().mean()\n"
    )
    path, source, sweeps = write_sweep(tmp_path, trainer="line.py:Line"), (tmp_path / "line.py").read_text(), {}
    for name, edit in {"first": ("", ""), "scaled": ("y / 1", "y / 9"), "moved": ("roll(0", "roll(1")}.items():
        (tmp_path / "line.py").write_text(source.replace(*edit))
        sweeps[name] = train_and_store_sweep(path, [{}], name).location
    assert headsweep.compare([sweeps["first"], sweeps["scaled"]]).endswith("report-with-scaled.html")
    with pytest.raises(InputError, match="they differ in the dev rows"):
        headsweep.compare([sweeps["first"], sweeps["moved"]])
