"""Tests that inference uses the training-time code, preserves the input row order and publishes no credentials."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headsweep.toolkit
import probe_data
from commands import load_mlflow_model
from headsweep import InputError
from headsweep.core.secret_scan import find_secret
from headsweep.source.pickling import create_class_source
from headsweep.tracking.experiments import open_client
from in_process import train_and_store_sweep
from samples import write_sweep

TRAINER = """
import json
from pathlib import Path

import pandas as pd, torch, headsweep
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

HERE = Path(__file__).parent
# IMPORTS

class Table(headsweep.Trainer):
    def split(self):
        table = pd.read_csv(self.data.path)
        self.keep(columns=["a", "b", "c"])
        # READ
        x, y = (torch.tensor(table[names].to_numpy("float32")) for names in (self.columns, ["label"]))
        # TRANSFORM
        return headsweep.Split(TensorDataset(x[:-10], y[:-10]), TensorDataset(x[-10:], y[-10:]))
    def model(self, params):
        # MODEL
        return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))
    def loss(self, model, batch, params):
        return (model(batch[0]) - batch[1]).square().mean()
    # METHODS
"""
TOKEN = "hf_" + "aB3dE5fG7h" * 3
LAST_SAMPLED_VALUE = probe_data.make_numeric_table(40).a[
    torch.randperm(40, generator=torch.Generator().manual_seed(0))[-1].item()
]


def train_table_sweep(directory, **replacements):
    """Return (sweep file, sweep directory, best checkpoint, that checkpoint's outputs for data.csv)."""
    source = TRAINER
    for marker, code in replacements.items():
        source = source.replace(f"# {marker.upper()}", code)
    (directory / "table.py").write_text(source)
    table = probe_data.make_numeric_table(40).assign(label=lambda frame: frame.a - frame.b)
    probe_data.write_csv(table, directory / "data.csv")
    path = write_sweep(directory, trainer="table.py:Table", data="data.csv", parameters={"epochs": 1})
    sweep = train_and_store_sweep(path, [{}])
    checkpoint = Path(headsweep.results(path).dir[0], "best.pt")
    weights, x = torch.load(checkpoint)["model"], torch.tensor(table[["a", "b", "c"]].to_numpy("float32"))
    outputs = (x @ weights["0.weight"].T + weights["0.bias"]).relu() @ weights["2.weight"].T + weights["2.bias"]
    return path, sweep, checkpoint, outputs.numpy()


def predict_array(source, data, trainer=None):
    output_path = Path(data).with_name(f"out-{len(list(Path(data).parent.iterdir()))}.npy")
    headsweep.predict(source, data, output_path, trainer)
    return np.load(output_path)


def edit_file(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_edited_trainer_is_not_used_for_existing_checkpoint(tmp_path):
    path, _, checkpoint, expected = train_table_sweep(tmp_path)
    data, trainer = tmp_path / "data.csv", f"{tmp_path}/table.py:Table"
    edit_file(tmp_path / "table.py", "ReLU", "Tanh")
    for arguments in ((path, data), (checkpoint, data, trainer)):
        np.testing.assert_allclose(predict_array(*arguments), expected, atol=1e-6)
    assert headsweep.evaluate(path, data).value[0] == pytest.approx(headsweep.results(path).dev_loss[0])
    headsweep.export(path, tmp_path / "model.pt2", "pt2")
    inputs = torch.tensor(pd.read_csv(data).to_numpy("float32")[:, :3])
    np.testing.assert_allclose(torch.export.load(tmp_path / "model.pt2").module()(inputs).detach(), expected, atol=1e-6)

    copy = shutil.copy(checkpoint, tmp_path / "copy.pt")
    with pytest.raises(InputError, match="The restored checkpoint gets dev_loss"):
        predict_array(copy, data, trainer)
    with pytest.raises(InputError, match="trained by different code"):
        pd.read_csv(data)[:30].to_csv(data, index=False)
        predict_array(copy, data, trainer)


def test_copied_sweep_directory_does_not_select_executed_code(tmp_path):
    _, sweep, checkpoint, expected = train_table_sweep(tmp_path)
    shutil.copytree(sweep.location, copy := tmp_path / "downloaded/sweep")
    (copy / "trainer/table.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    actual = predict_array(
        copy / "trials" / checkpoint.parent.name, tmp_path / "data.csv", f"{tmp_path}/table.py:Table"
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert not (tmp_path / "ran").exists()


def test_edited_module_on_sys_path_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/activation_choice.py").write_text("NAME = 'ReLU'")
    imports = f"import sys; sys.path.insert(0, {str(tmp_path / 'lib')!r}); import activation_choice"
    model = "return nn.Sequential(nn.Linear(3, 4), getattr(nn, activation_choice.NAME)(), nn.Linear(4, 1))"
    path, _, _, expected = train_table_sweep(tmp_path, imports=imports, model=model)
    (tmp_path / "lib/activation_choice.py").write_text("NAME = 'Sigmoid'")
    del sys.modules["activation_choice"]
    np.testing.assert_allclose(predict_array(path, tmp_path / "data.csv"), expected, atol=1e-6)


def test_deployment_method_added_later_is_used_once_the_score_is_verified(tmp_path):
    path, _, _, expected = train_table_sweep(tmp_path)
    method = (
        "def raw_inputs(self, params): return headsweep.toolkit.RawInputs(pd.read_csv(self.data.path).values[:, :3])"
    )
    edit_file(tmp_path / "table.py", "# METHODS", method)
    edit_file(tmp_path / "table.py", "# IMPORTS", "import headsweep.toolkit")
    unlabelled = probe_data.write_csv(pd.read_csv(tmp_path / "data.csv").drop(columns="label"), tmp_path / "new.csv")
    np.testing.assert_allclose(predict_array(path, unlabelled), expected, atol=1e-6)
    edit_file(tmp_path / "table.py", "ReLU", "Tanh")
    with pytest.raises(InputError, match="The restored checkpoint gets dev_loss"):
        predict_array(path, unlabelled)


def test_scored_module_missing_from_checkpoint_is_rejected(tmp_path):
    methods = """
    def after_step(self, model, params, step):
        self.late = getattr(self, "late", None) or nn.Linear(3, 1)
    def measure(self, model, batch, params):
        return {"dev_loss": (getattr(self, "late", model)(batch[0]) - batch[1]).square()[:, 0]}"""
    (tmp_path / "a").mkdir()
    with pytest.raises(InputError, match=r"not be the scored model|The restored checkpoint gets"):
        predict_array(train_table_sweep(tmp_path / "a", methods=methods)[0], tmp_path / "a/data.csv")


@pytest.mark.parametrize(
    ("replacements", "cause"),
    [
        ({"read": "table = pd.concat(train_test_split(table, random_state=0))"}, "shuffles the rows"),
        ({"read": "table = table.sort_values('a')"}, "shuffles the rows"),
        ({"read": "table = table[table.a < 1]"}, "not one for each row"),
        (
            {"read": f"table['a'] = table.a.mask((table.a - {LAST_SAMPLED_VALUE}).abs() < 1e-9, table.a.mean())"},
            "computes them from other rows",
        ),
        ({"transform": "x = x - x.mean(0)"}, "computes them from other rows"),
        ({"transform": "assert len(x) == 40; x = x - x.mean(0)"}, "computes them from other rows"),
        ({"read": "table['a'] = (table.a > 0).astype('category').cat.codes"}, "computes them from other rows"),
        ({"read": "table = table.assign(c=1e4).sample(frac=1, random_state=0)"}, "shuffles the rows"),
        (
            {"methods": "def prepare(self, batch, pack, training): return [t.sort(0)[0] for t in batch]"},
            "reorders or mixes the rows",
        ),
    ],
)
def test_predictions_misaligned_with_input_rows_are_rejected(tmp_path, replacements, cause):
    path, *_ = train_table_sweep(tmp_path, **replacements)
    with pytest.raises(InputError, match=f"{cause}.*`raw_inputs`"):
        predict_array(path, tmp_path / "data.csv")


def test_repeated_calls_with_different_outputs_are_rejected(tmp_path):
    measure = "def measure(self, model, batch, params): return {'dev_loss': (model(batch[0]) + model(batch[2]))[:, 0]}"
    source = (
        "return headsweep.Split(*(TensorDataset(x[part], y[part], -x[part]) for part in (slice(30), slice(30, 40))))"
    )
    with pytest.raises(InputError, match="combines several calls"):
        predict_array(train_table_sweep(tmp_path, methods=measure, transform=source)[0], tmp_path / "data.csv")


@pytest.mark.parametrize(
    ("loss_input", "transform", "cause"),
    [
        ("x.nan_to_num() if x.any() and len(x) == 10 else x", "x", "computed outside the model"),
        ("x.t()", "x.t()", "is not the batch axis"),
        ("x", "x - x.mean(0)", "others in its batch"),
        ("x, int(x.any())", "x", "value in Python"),
    ],
)
def test_call_that_a_predictor_cannot_reproduce_is_rejected(tmp_path, loss_input, transform, cause):
    imports = f"""
class Wrapper(nn.Sequential):
    def forward(self, x, scale=1): return super().forward({transform}) * scale"""
    model = "return Wrapper(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))"
    loss = f"def loss(self, model, batch, params): x, y = batch; return (model({loss_input}) - y).square().mean()"
    with pytest.raises(InputError, match=cause):
        predict_array(train_table_sweep(tmp_path, imports=imports, model=model, methods=loss)[0], tmp_path / "data.csv")


@pytest.mark.parametrize(
    "replacements",
    [
        {"methods": "def loader(self, data, params, training): return DataLoader(Negated(data, range(len(data))), 8)"},
        {"transform": "data = [*zip(x, y)]; return headsweep.Split(*(Negated(data, rows) for rows in PARTS))"},
    ],
)
def test_predictions_include_the_transform_of_a_dataset_wrapper(tmp_path, replacements):
    imports = """
PARTS = range(30), range(30, 40)
class Negated(Subset):
    def __getitem__(self, index): return [-value for value in self.dataset[self.indices[index]]]
    def __getitems__(self, indices): return [self[index] for index in indices]"""
    path, *_ = train_table_sweep(tmp_path, imports=imports, **replacements)
    errors = predict_array(path, tmp_path / "data.csv")[30:, 0] + pd.read_csv(tmp_path / "data.csv").label[30:]
    assert (errors**2).mean() == pytest.approx(headsweep.results(path).dev_loss[0], rel=1e-4)


@pytest.mark.parametrize("transform", ["x = x / 10", "x[-2, 0] = 0"])
def test_columns_that_split_changes_are_not_read_from_a_dataframe(tmp_path, monkeypatch, transform):
    _, sweep, _, _ = train_table_sweep(tmp_path, transform=transform)
    with pytest.raises(InputError, match="no stored names for its input columns"):
        load_mlflow_model(sweep, monkeypatch).predict(pd.read_csv(tmp_path / "data.csv")[["a", "b", "c"]])


def test_array_file_is_preprocessed_by_split(tmp_path):
    source = TRAINER.replace(
        "pd.read_csv(self.data.path)", "pd.DataFrame(np.load(self.data.path) / 255, columns=[*'abc'])"
    )
    (tmp_path / "table.py").write_text(source.replace('["label"]', '["a"]').replace("# IMPORTS", "import numpy as np"))
    np.save(tmp_path / "data.npy", rows := np.random.default_rng(0).integers(0, 255, (40, 3)))
    train_and_store_sweep(
        path := write_sweep(tmp_path, trainer="table.py:Table", data="data.npy", parameters={"epochs": 1}), [{}]
    )
    errors = predict_array(path, tmp_path / "data.npy")[30:, 0] - rows[30:, 0] / 255
    assert (errors**2).mean() == pytest.approx(headsweep.results(path).dev_loss[0], rel=1e-4)


def test_outputs_are_independent_of_row_count(tmp_path):
    imports = """
class Recurrent(nn.Sequential):
    def forward(self, x): return super().forward(x).squeeze(), torch.zeros(2, x.shape[0], 3)"""
    model = "return Recurrent(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))"
    loss = "def loss(self, model, batch, params): return (model(batch[0])[0] - batch[1][:, 0]).square().mean()"
    path, _, _, expected = train_table_sweep(tmp_path, imports=imports, model=model, methods=loss)
    for row_count in (1, 2):
        np.save(tmp_path / "rows.npy", pd.read_csv(tmp_path / "data.csv").to_numpy()[:row_count, :3])
        np.testing.assert_allclose(predict_array(path, tmp_path / "rows.npy"), expected[:row_count, 0], atol=1e-6)
    assert headsweep.export(path, tmp_path / "model.onnx") == {"input": [None, 3]}


def test_secret_passed_to_keep_is_rejected(tmp_path):
    with pytest.raises(InputError, match="would store the secret `api_key`"):
        train_table_sweep(tmp_path, read="self.keep(config={'width': 3, 'api' '_key': 'abc' * 3})")


def test_shuffled_dev_loader_does_not_reorder_predictions(tmp_path):
    loader = "def loader(self, dataset, params, training): return DataLoader(dataset, 8, shuffle=True)"
    path, _, _, expected = train_table_sweep(tmp_path, methods=loader)
    np.testing.assert_allclose(predict_array(path, tmp_path / "data.csv"), expected, atol=1e-6)


def test_mlflow_model_reads_tables_by_name_and_lists_the_trainers_imports(tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    _, sweep, _, expected = train_table_sweep(tmp_path / "a")
    model, table = load_mlflow_model(sweep, monkeypatch), pd.read_csv(tmp_path / "a/data.csv")
    assert model.metadata.get_input_schema().input_names() == ["a", "b", "c"]
    for inputs in (table[["c", "label", "a", "b"]], table.to_numpy()[:, :3], table.to_dict("records")):
        np.testing.assert_allclose(model.predict(inputs), expected, atol=1e-6)
    assert model.predict(np.ones((2, 3), int)).shape == (2, 1)
    with pytest.raises(InputError, match="needs the input or column b"):
        model.predict(table[["a", "c", "label"]])
    (requirements,) = tmp_path.glob("a/runs/mlartifacts/**/requirements.txt")
    assert {"scikit-learn", "pandas"} <= {line.partition("==")[0] for line in requirements.read_text().split()}

    import mlflow

    mlflow.register_model(f"models:/{model.metadata.model_id}", "table")
    (tmp_path / "a").rename(tmp_path / "b")
    open_client(uri := f"sqlite:///{tmp_path}/b/runs/mlflow.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    np.testing.assert_allclose(mlflow.pyfunc.load_model("models:/table/1").predict(table), expected, atol=1e-6)


def test_model_that_depends_on_a_changed_file_fails_its_self_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("slope.json").write_text("0")
    model = "return nn.Sequential(nn.Linear(3, 4), nn.LeakyReLU(json.load(open('slope.json'))), nn.Linear(4, 1))"
    path, sweep, _, _ = train_table_sweep(tmp_path, model=model)
    load_mlflow_model(sweep, monkeypatch)
    Path("slope.json").write_text("0.5")
    for deploy in (lambda: predict_array(path, tmp_path / "data.csv"), lambda: load_mlflow_model(sweep, monkeypatch)):
        with pytest.raises(InputError, match=r"no longer reproduces|The restored checkpoint gets"):
            deploy()


def find_files_containing(directory, text):
    return [file for file in directory.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


def test_files_that_split_opens_are_not_published_and_secrets_are_not_stored(tmp_path, monkeypatch):
    files = {"kaggle.json": '{"username": "me", "key": "0123"}', "tokens.txt": "<mask>", "notes.txt": "only for split"}
    files |= {"private.txt": "open sesame"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "private.txt").chmod(0o600)
    read = "[(HERE / name).read_text() for name in ('kaggle.json', 'notes.txt', 'private.txt')]"
    path, sweep, _, expected = train_table_sweep(tmp_path, read=read, model="(HERE / 'tokens.txt').read_text()")
    assert "without kaggle.json" in headsweep.check(path)["deployment"]
    np.testing.assert_allclose(
        load_mlflow_model(sweep, monkeypatch).predict(pd.read_csv(tmp_path / "data.csv")), expected, atol=1e-6
    )
    assert not find_files_containing(tmp_path / "runs", '"0123"') + find_files_containing(tmp_path / "runs", "sesame")
    # The MLflow model also contains the headsweep package, which the assertion excludes.
    published = tmp_path.glob("runs/mlartifacts/**/trainer/[a-z]*.*")
    assert {file.name for file in published if file.parents[1].name != "headsweep"} == {"table.py", "tokens.txt"}
    assert (tmp_path / "runs/sweep/trainer/notes.txt").exists()


def test_module_with_a_token_trains_and_predicts_but_is_never_stored(tmp_path, monkeypatch):
    (tmp_path / "login_settings.py").write_text(f"HF_TOKEN = {TOKEN!r}")
    path, sweep, _, expected = train_table_sweep(tmp_path, imports="import login_settings")
    with pytest.raises(InputError, match=r"login_settings\.py: line 1 looks like a credential"):
        load_mlflow_model(sweep, monkeypatch)
    edit_file(tmp_path / "table.py", "ReLU", "Tanh")
    np.testing.assert_allclose(predict_array(path, tmp_path / "data.csv"), expected, atol=1e-6)
    cache = Path(headsweep.toolkit.cache_folder("trainers"))
    assert not find_files_containing(tmp_path / "runs", TOKEN) + find_files_containing(cache, TOKEN)


def test_class_that_uses_a_token_is_rejected(tmp_path):
    (tmp_path / "script.py").write_text(
        TRAINER.replace("# IMPORTS", "API_KEY = 'abcdefgh'").replace("# READ", "API_KEY")
    )
    with pytest.raises(InputError, match="uses API_KEY, which contains a credential"):
        create_class_source(runpy.run_path(str(tmp_path / "script.py"))["Table"])


def test_hash_of_class_with_nested_params_is_equal_across_processes(tmp_path):
    script = TRAINER.replace("# METHODS", "class Params(headsweep.Params):\n        width: int = 3") + (
        "from headsweep.source.pickling import hash_class, create_class_source\n"
        "from headsweep.data.loading import load_class\n"
        "print(hash_class(Table), hash_class(load_class(create_class_source(Table))))"
    )
    (tmp_path / "script.py").write_text(script.replace("from sklearn", "# "))
    first, second = (subprocess.check_output([sys.executable, tmp_path / "script.py"]) for _ in range(2))
    assert first == second


@pytest.mark.parametrize(
    ("name", "text", "is_secret"),
    [
        ("cfg.yaml", "hf_token: abcdefgh", True),
        ("cfg.json", '{"db": "postgresql://me:pw@db/x"}', True),
        ("credentials.txt", "abc", True),
        ("account.json", '{"username": "me", "key": "5f3a9c1e7b2d4086a1c3e5f7092b4d6e"}', True),
        ("service.toml", 'login = "q7w2e9r4t1y6u3i8"', True),
        ("hub.txt", "k2j4h6g8f0d1s3a5\n", True),
        ("helper.py", "PASSWORD = 'abcdefgh'", True),
        ("helper.py", f"login({TOKEN!r})", True),
        ("helper.py", "wandb.login(key='5f3a9c1e7b2d4086a1c3e5f7092b4d6e5f3a9c1e')", True),
        ("helper.py", "os.environ['WANDB_API_KEY'] = 'abcdefgh'", True),
        ("helper.py", "key = os.getenv('SERVICE_TOKEN', 'abcdefgh')", True),
        ("helper.py", "connect('me', 'Zq8xK2mP9vL4nR7tW1yB5cD3fG6hJ0sA')", True),
        ("helper.py", 'DSN = "host=db user=me password=Winter2026x"', True),
        ("helper.py", 'AUTH = ("me", "Summer2026x")', True),
        ("helper.py", 'DB_PASS = "Spring2026x"', True),
        ("helper.py", "login(user=name, password=password)", False),
        ("helper.py", "token = tokenizer(text)", False),
        ("helper.py", 'token = "<mask>"', False),
        ("helper.py", 'pad_token = "padding"', False),
        ("helper.py", "token = os.environ['HF_TOKEN']", False),
        ("helper.py", "batch.get(key='attention_mask')", False),
        ("helper.py", "load('timm/vit_base_patch16_224.augreg2_in21k_ft_in1k', 'Qwen/Qwen2.5-0.5B-Instruct')", False),
        ("helper.py", "revision = 'ed25f3a31f01632728cabb09d1542f84ab7b0056'", False),
        ("cfg.json", '{"revision": "ed25f3a31f01632728cabb09d1542f84ab7b0056", "model": "resnet18"}', False),
        ("cfg.yaml", "max_tokens: 100000", False),
        ("tokens.txt", "[PAD]\n[UNK]\npassword\n", False),
        ("vocab.json", '{"password": 123456, "token": 234567}', False),
    ],
)
def test_find_secret_detects_only_credentials(name, text, is_secret):
    assert bool(find_secret(name, text.encode())) == is_secret


@given(st.text("abcXYZ019", min_size=8, max_size=30).filter(lambda text: not text.isdigit()))
def test_rejection_reason_omits_secret(secret):
    assert find_secret("settings.py", f"API_KEY = '{secret}'".encode()) == "line 1 looks like a credential"


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"transform": "x = x - x.mean(0)"}, "from its other rows"),
        ({"transform": "y = y.expand(-1, 2 if self.data.path.endswith('b.csv') else 1)"}, "has the shapes"),
        ({"transform": "y = y.round().unique(return_inverse=True)[1].float()"}, "from its other rows"),
        ({"transform": "x = torch.tensor(table.drop(columns='label').to_numpy('float32'))"}, "by position"),
        (
            {
                "transform": "self.mean = x.mean(0)",
                "model": "net = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1)); "
                "net.mean = self.mean; return net",
            },
            "`model` uses a value",
        ),
    ],
)
def test_evaluate_rejects_other_data_that_would_be_encoded_differently(tmp_path, replacements, message):
    path, *_ = train_table_sweep(tmp_path, **replacements)
    other = probe_data.write_csv(pd.read_csv(tmp_path / "data.csv")[:30][["b", "a", "c", "label"]], tmp_path / "b.csv")
    with pytest.raises(InputError, match=message):
        headsweep.evaluate(path, other)


def test_evaluate_scores_new_data_using_stored_names(tmp_path):
    path, _, _, outputs = train_table_sweep(tmp_path)
    table = pd.read_csv(tmp_path / "data.csv")[:30][["b", "a", "c", "label"]]
    scores = headsweep.evaluate(path, probe_data.write_csv(table, tmp_path / "other.csv"))
    assert scores.value[0] == pytest.approx(((outputs[:30, 0] - table.label) ** 2).mean(), rel=1e-4)


def test_input_width_that_depends_on_the_file_is_rejected(tmp_path):
    encoding = "x = torch.tensor(pd.get_dummies(table.a.mul(10).round() % 3).to_numpy('float32'))"
    path, *_ = train_table_sweep(tmp_path, transform=encoding)
    with pytest.raises(InputError, match="computes them from other rows"):
        predict_array(path, tmp_path / "data.csv")


def test_exported_program_contains_no_data_rows(tmp_path):
    headsweep.export(train_table_sweep(tmp_path)[0], tmp_path / "model.pt2", "pt2")
    assert not torch.export.load(tmp_path / "model.pt2").example_inputs[0][0].any()


def test_credential_in_the_data_settings_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"data\.access: the value matches the pattern of a credential"):
        train_table_sweep(tmp_path, methods=f"class Data(headsweep.Data): access: str = 'hf_' + {TOKEN[3:13]!r} * 3")
