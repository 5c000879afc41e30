#!/usr/bin/env bash
# Creates .venv, with pip and uv, on the Python that .python-version names. uv downloads that version if it is missing.
set -euo pipefail
cd "$(dirname "$0")/.."
unset UV_TORCH_BACKEND
python_version=$(cat .python-version)
if [ -x .venv/bin/uv ] && [ -x ".venv/bin/python$python_version" ]; then exit; fi
bootstrap_venv=$(mktemp -d)
trap 'rm -rf "$bootstrap_venv"' EXIT
"${PYTHON:-python3}" -m venv "$bootstrap_venv"
"$bootstrap_venv/bin/pip" install -q -c constraints.txt uv
"$bootstrap_venv/bin/uv" venv -q --clear --python "$python_version" .venv
"$bootstrap_venv/bin/uv" pip install -q --python .venv/bin/python -c constraints.txt pip uv
