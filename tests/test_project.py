"""Tests of the documentation, the import layering and the scripts."""

import re
import runpy
import subprocess
import sys

import pytest

from samples import ROOT


def test_docs_contain_tested_examples():
    page = (ROOT / "docs/own-trainer.md").read_text()
    for name in ("line.py", "line.yaml", "cnn.py", "cnn.yaml"):
        assert (ROOT / "examples" / name).read_text() in page


def test_generated_reference_is_up_to_date():
    for name, text in runpy.run_path(str(ROOT / "scripts/write_reference.py"))["render_pages"]().items():
        assert (ROOT / "docs" / name).read_text() == text, f"docs/{name} is stale. Run scripts/write_reference.py."


@pytest.mark.parametrize("trainer", ["probe", "confhead", "uncertainty", "regressor"])
def test_glossary_lists_every_metric(trainer):
    from headsweep.data.loading import load_class
    from headsweep.source.trainer_source import find_trainer_source

    section = (ROOT / "docs/metrics.md").read_text().partition(f"## {trainer}")[2].partition("\n## ")[0]
    assert all(f"`{name}`" in section for name in load_class(find_trainer_source(trainer)).metrics)


def test_only_runtime_and_cluster_packages_import_ray_outside_tune():
    """Check the Ray imports with a regex, because import-linter treats `ray` and `ray.tune` as one module."""
    sources = [*ROOT.glob("src/**/*.py"), *ROOT.glob("trainers/**/*.py")]
    pattern = re.compile(r"^\s*(import|from) (ray(?!\.tune| import tune))\b", re.M)
    packages = {path.parent.name for path in sources if pattern.search(path.read_text())}
    assert packages == {"runtime", "ray_compat", "cluster"}


def test_cli_import_loads_no_large_dependencies():
    program = (
        "import sys, headsweep.cli.commands; print({'torch', 'ray', 'mlflow', 'pandas', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.slow
def test_small_gpu_benchmark_runs_without_ray_or_mlflow():
    program = (
        "import sys, runpy; sys.modules.update(ray=None, mlflow=None); runpy.run_path('gpu.py', run_name='__main__')"
    )
    process = subprocess.run(
        [sys.executable, "-c", program, "--small"], cwd=ROOT / "benchmarks", capture_output=True, text=True
    )
    assert re.search(r"pack, data streamed +\d", process.stdout), process.stderr


def test_builtin_trainers_import_only_documented_names():
    import headsweep.toolkit

    code = "".join(path.read_text() for path in ROOT.glob("trainers/**/*.py"))
    assert set(re.findall(r"(?:from|import) headsweep(\.[\w.]+)", code)) == {".toolkit"}
    page = (ROOT / "docs/toolkit.md").read_text()
    assert [name for name in headsweep.toolkit.__all__ if not re.search(rf"`{name}\b", page)] == []
