"""Tests of sweep file parsing, type coercion and validation errors."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import headsweep
from commands import run_cli
from headsweep import InputError
from headsweep.cli.json_schema import build_sweep_schema
from headsweep.config.entries import PRIOR_DISTRIBUTIONS, ParameterSpec
from headsweep.config.schema import Sweep
from headsweep.config.sweep_file import load_sweep_file, parse_overrides
from headsweep.config.yaml_io import read_mapping
from headsweep.sweep.plan import check_sweep_definition
from samples import ROOT

BASE_YAML = "trainer: confhead\ndata: example\n"


def load_definition(directory, text, **overrides):
    (directory / "s.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return check_sweep_definition(load_sweep_file(directory / "s.yaml", overrides))


def test_sweep_file_values_are_normalized_and_coerced(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = """\ufeffname: Größe 2 é
trainer: Confhead
data: mes données
storage: ~/my runs
method: Random
run_cap: "4"
time_budget: 1h 30min
metric: {name: dev_ause, goal: Minimize}
early_terminate:
parameters:
  lr: {values: [1e-3, "0.001", 3E-4]}
  epochs: "8"
  tau: {min: "0.02", max: 3e-1}
  class_weight: {values: [Balanced, "2"]}
"""
    space = load_definition(tmp_path, text.replace("\n", "\r\n")).space
    sweep = load_sweep_file(tmp_path / "s.yaml").sweep
    assert (sweep.name, sweep.run_cap, sweep.time_budget, sweep.method) == ("Größe 2 é", 4, 5400, "random")
    assert (sweep.data["path"], sweep.storage) == (f"{tmp_path}/mes données", f"{tmp_path}/my runs")
    assert [space.dimensions[name].values for name in ("lr", "epochs", "class_weight")] == [
        (1e-3, 3e-4),
        (8,),
        ("balanced", 2),
    ]


def test_overrides_are_yaml_and_relative_to_working_directory(tmp_path, monkeypatch):
    (tmp_path / "s.yaml").write_text("trainer: t.py:T\ndata: {path: a, dev_fraction: 0.2}\nparameters: {lr: 1}")
    monkeypatch.chdir("/")
    sweep = load_sweep_file(
        tmp_path / "s.yaml", parse_overrides(["data=b", "parameters.lr.values=[1e-3, 2]", "name=007"])
    ).sweep
    assert (sweep.trainer, sweep.data, sweep.name) == (f"{tmp_path}/t.py:T", {"path": "/b", "dev_fraction": 0.2}, "007")
    assert (sweep.parameters, sweep.storage) == ({"lr": {"values": [1e-3, 2]}}, "/runs")


def test_wandb_file_loads_and_reports_differences(tmp_path, capsys):
    wandb = """program: train.py
project: depth
entity: lab
command: ["${env}", python, "${program}"]
description: From W&B
method: bayes
run_cap: 4
metric: {goal: minimize, name: dev_ause, target: 0.001}
early_terminate: {type: hyperband, max_iter: 27, s: 2}
parameters:
  batch_size: {distribution: q_log_uniform_values, q: 8, min: 8, max: 64}
  epochs: {distribution: int_uniform, min: 1, max: 30}
  tau: {distribution: q_uniform, min: 0.05, max: 0.2, q: 0.05}
  lr: {distribution: constant, value: 0.01}
"""
    assert load_definition(tmp_path, BASE_YAML + wandb).space.dimensions["tau"].list_values() == [0.05, 0.1, 0.15, 0.2]
    assert headsweep.check(tmp_path / "s.yaml")["search"] == "bayes over batch_size, epochs, tau"
    assert capsys.readouterr().err.splitlines() == [
        "Ignoring keys that only W&B uses: program, command, project, entity.",
        "metric.impute is `best` by default. W&B's default is `worst`.",
    ]


ALIAS_EXPANSION_YAML = "a: &a0 [1, 1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 12)
)
HUNDRED_VALUE_ENTRY = f"{{values: {list(range(1, 101))}}}"
INVALID_CASES = [
    ("parameters:\n\tlr: 1", "line 4: YAML does not allow a tab"),
    ("seed: 1\nseed: 2", "line 4: the key seed repeats line 3"),
    ("parameters: {lr: {min: 2, max: 1}}", r"parameters\.lr: min \(2\) is above max \(1\)"),
    ("parameters: {lr: -1e-3}", r"parameters\.lr: expected greater than 0"),
    ("parameters: {lr: {values: []}}", r"parameters\.lr\.values: the list is empty"),
    ("parameters: {lr: [1, 2]}", r"parameters\.lr: .*\{values: "),
    ("parameters: {lr: nan}", r"parameters\.lr: expected a finite number"),
    ("parameters: {clas_weight: 1}", "Did you mean class_weight"),
    ("parameters: {class_weight: even}", r"parameters\.class_weight: expected 'balanced' or a valid number"),
    ("parameters: {lr: {valeus: [1]}}", r"parameters\.lr\.valeus: unknown key\. Did you mean values"),
    ("parameters: {lr: {values: [1, 2], probabilities: [0.5, 0.1]}}", r"lr\.probabilities: give 2 numbers"),
    (
        "parameters: {batch_size: {distribution: q_log_uniform, min: 3.4657, max: 5.5452, q: 8}}",
        "_values, min: 32, max: 256, q: 8",
    ),
    ("parameters: {lr: {distribution: inv_log_uniform, min: 2.303, max: 9.21}}", "_values, min: 0.0001, max: 0.1"),
    ("parameters: {lr: {distribution: normal, min: 0, max: 1}}", "takes `mu` and `sigma`, not `min`"),
    ("parameters: {lr: {parameters: {a: 1}}}", "a parameter that is a pydantic model"),
    ("metric: weights", r"List it second, as in \[dev_ause, weights\]"),
    ("metric: [dev_ause, dev_loss]\nparameters: {tau: {values: [0.1, 0.2]}}", "dev_loss can't rank"),
    ("method: tpe", "method: expected grid, random, bayes"),
    ("learn_from: runs/other", "only `method: bayes`"),
    ("parameters: {eval_tau: {values: [0.1, 0.2]}}", "defines the data"),
    ("parameters: {lr: {distribution: log_uniform, min: 1e-4, max: 0.1}}", "log_uniform_values, min: 0.0001, max: 0.1"),
    ("parameters: {lr: {min: 0.1, max: 1}}", "a grid cannot enumerate this range"),
    (
        f"parameters: {{lr: {HUNDRED_VALUE_ENTRY}, tau: {HUNDRED_VALUE_ENTRY}, epochs: {HUNDRED_VALUE_ENTRY}}}",
        "1,000,000 points, and the limit is 100,000",
    ),
    ("parameters: {lr: {value: 1, when: {tau: 1}}, tau: {value: 1, when: {lr: 1}}}", "form a cycle"),
    (
        "metric: dev_loss\nparameters: {tau: {values: [0.1, 0.2]}}",
        "changes with tau.*Rank by one of: dev_ause, dev_aurg",
    ),
    ("metric: dev_loss\nparameters: {class_weight: {values: [1, 2]}}", "changes with class_weight.*dev_ece"),
    ("metric: dev_brier\nstart_with: [{tau: 0.3}]", "changes with tau"),
    ("metric: {name: dev_auroc, goal: minimize}", "would select the worst trial"),
    ("metric: val_loss", "Did you mean dev_loss"),
    ("methd: grid", "methd: unknown key. Did you mean method"),
    ("resources: {worker: 2}", r"resources\.worker: unknown key\. Did you mean workers"),
    ("time_budget: soon", "time_budget: 'soon' is not a duration"),
    ("name: ../elsewhere", "name: .* is not a valid directory name"),
    ("name: ..", "is not a valid directory name"),
    (ALIAS_EXPANSION_YAML, "expands to more than"),
    ("a: &a [*a]", "expands to more than"),
    ("a: " + "[" * 5000, "nested more than"),
    ("#" * 300_000, "larger than the limit"),
    ("seed: !!python/object/apply:os.getpid []", "line 3"),
]


@pytest.mark.parametrize(("text", "message"), INVALID_CASES, ids=[text[:50] for text, _ in INVALID_CASES])
def test_validation_error_includes_file_key_and_hint(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"s\.yaml.*{message}"):
        load_definition(tmp_path, BASE_YAML + text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "repeats"),
        ("resources: {workers: 2, gpus_per_worker: 0.5}", "NCCL"),
        ("resources: {workers: 999, gpus_per_worker: 1}", "needs 999"),
    ],
)
@pytest.mark.extended
def test_invalid_input_exits_with_code_2_before_training(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(BASE_YAML + text)
    assert message in run_cli("run", "s.yaml", code=2, cwd=tmp_path).stderr
    assert not list(tmp_path.glob("runs/*/trials"))


SCHEMA_TOKENS = [
    *Sweep.model_fields,
    *ParameterSpec.model_fields,
    "lr",
    "widths",
    "tau",
    "epochs",
    "path",
    "auto",
    "bayes",
    "q_uniform",
]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | st.sampled_from(SCHEMA_TOKENS)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(SCHEMA_TOKENS) | st.integers(), inner, max_size=3)
    ),
    max_leaves=8,
)
NUMBERS = st.floats() | st.integers(-3, 40)
ENTRIES = VALUES | st.fixed_dictionaries(
    {"min": NUMBERS, "max": NUMBERS},
    optional={
        "q": NUMBERS,
        "when": VALUES,
        "distribution": st.sampled_from(["q_uniform", "log_uniform", "q_log_uniform_values", "int_uniform"]),
    },
)
ENTRIES |= st.fixed_dictionaries(
    {"distribution": st.sampled_from(PRIOR_DISTRIBUTIONS)}, optional=dict.fromkeys(["q", "mu", "sigma", "a"], NUMBERS)
)
FILES = st.one_of(
    st.binary(max_size=60),
    st.text("ab:-[]{}&*!,\n \t#'\"<|?0.e", max_size=40).map(lambda text: BASE_YAML + text),
    st.dictionaries(st.sampled_from(SCHEMA_TOKENS), VALUES, max_size=2).map(
        lambda keys: yaml.safe_dump(yaml.safe_load(BASE_YAML) | keys, sort_keys=False)
    ),
    st.dictionaries(
        st.sampled_from(["lr", "widths", "epochs", "class_weight", "weight_decay"]), ENTRIES, max_size=2
    ).map(lambda entries: BASE_YAML + yaml.safe_dump({"method": "random", "parameters": entries}, sort_keys=False)),
)


@settings(max_examples=400)
@given(FILES)
def test_arbitrary_sweep_file_raises_only_input_error(tmp_path, text):
    try:
        definition = load_definition(tmp_path, text)
    except InputError as error:
        assert "s.yaml" in str(error)
    else:
        assert definition.initial_configurations[-1] in definition.space


@pytest.mark.parametrize(
    "path", [*ROOT.glob("sweeps/*.yaml"), ROOT / "examples/digits.yaml"], ids=lambda path: path.name
)
def test_bundled_sweep_files_are_valid_and_match_schema(path):
    import jsonschema

    source, content = check_sweep_definition(load_sweep_file(path)).source, read_mapping(path)
    schema = json.loads(json.dumps(build_sweep_schema(None if source.files else source.name)))
    jsonschema.validate(content, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(content | {"parameters": {"lr": {"valeus": [1]}}}, schema)
