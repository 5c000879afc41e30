BIN := .venv/bin

.PHONY: install models demo test test-extended test-slow test-cluster test-gpu lint benchmark

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt .python-version
	scripts/venv.sh
	$(BIN)/uv pip install -q --compile-bytecode --python $(BIN)/python -c constraints.txt -e ".[dev]"
	touch $@

# Tests download nothing. Without this, the one of a pretrained backbone is skipped.
models: install
	$(BIN)/hf download --quiet microsoft/resnet-50 config.json model.safetensors

demo: install
	$(BIN)/headsweep run sweeps/confhead-demo.yaml

# Two files at a time, so idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile

test: install
	$(BIN)/python -m compileall -q src trainers
	$(PYTEST) -m "not extended and not slow"

test-extended: install
	$(PYTEST) --no-loadscope-reorder -m "extended and not slow"

test-slow: install
	$(BIN)/pytest -q -m slow

# Several hosts on one machine. It needs root; docs/cluster.md lists the programs.
test-cluster: install build/wheels
	$(BIN)/pytest -q tests/multi_host

# Every GPU check and benchmark. The results are in build/gpu.md.
test-gpu: install
	$(BIN)/python scripts/check_gpu.py $(STAGES)

# What test hosts with no network install from.
build/wheels: pyproject.toml constraints.txt | install
	$(BIN)/pip download -q -d $@ -c constraints.txt ".[examples,nuscenes,probe]" editables hatchling pip uv
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: install
	$(BIN)/python benchmarks/run.py
