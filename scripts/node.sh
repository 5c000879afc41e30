#!/usr/bin/env bash
# `ray up` runs this script on each node, from cluster.yaml and cluster-own.yaml.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
state=~/.headsweep
mkdir -p "$state"

case "$1" in
install)
  python3 -m ensurepip --version >/dev/null 2>&1 || { sudo apt-get update -q && sudo apt-get install -qy python3-venv; }
  UV_MANAGED_PYTHON=1 bash "$checkout/scripts/venv.sh"  # A uv-managed Python gives all nodes the same build.
  # `auto` selects the PyTorch build for the node's GPU driver. An empty value selects the index's default build.
  backend=${UV_TORCH_BACKEND-auto}
  env -u UV_TORCH_BACKEND "$checkout/.venv/bin/uv" pip install -q --compile-bytecode ${backend:+--torch-backend "$backend"} \
    --python "$checkout/.venv/bin/python" -c "$checkout/constraints.txt" -e "${checkout}[examples,nuscenes,probe]"
  cat >"$state/env" <<EOF
. ~/.headsweep-settings
export PATH="$checkout/.venv/bin:\$PATH"
export MLFLOW_TRACKING_URI=http://127.0.0.1:5000 MLFLOW_DISABLE_TELEMETRY=true
export RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor  # Nodes may run different Python patch releases.
export RAY_ROTATION_MAX_BYTES=20000000 RAY_ROTATION_BACKUP_COUNT=1
EOF
  grep -qs '.headsweep/env' ~/.bashrc || echo '. ~/.headsweep/env' >>~/.bashrc
  ;;
mlflow)
  # The server binds to loopback, so access requires SSH. If an earlier server holds the lock, no new server starts.
  . "$state/env"
  MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false setsid nohup flock -n "$state/mlflow.lock" \
    mlflow server --host 127.0.0.1 --port 5000 --workers 1 --uvicorn-opts "--log-level warning" \
    --backend-store-uri "sqlite:///$state/mlflow.db" --artifacts-destination "$state/mlartifacts" \
    </dev/null >>"$state/mlflow.log" 2>&1 &
  sleep 1  # Wait for the server to detach, because closing the SSH session would terminate it.
  ;;
*)
  echo "usage: node.sh install|mlflow" >&2
  exit 2
  ;;
esac
