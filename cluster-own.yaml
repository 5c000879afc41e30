# headsweep on your own machines. Each needs SSH, rsync, and a Python 3 with venv.
#   ray up cluster-own.yaml
#   headsweep submit sweeps/confhead-demo.yaml --cluster cluster-own.yaml
#   headsweep ui --cluster cluster-own.yaml

# ----------------------------------------- Edit these values ------------------------------------------
cluster_name: headsweep-own
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/headsweep  # `ray up` copies it to the head, so make one for this cluster alone
initialization_commands:  # a folder that every machine mounts, or an s3:// URI
  - echo 'export HEADSWEEP_STORAGE=/mnt/shared/headsweep' > ~/.headsweep-settings
# ------------------------------------------------------------------------------------------------------
upscaling_speed: 100

# From here on, cluster.yaml is the same. Versions are pinned in constraints.txt.
auth_mode: token
file_mounts: {~/headsweep: .}
rsync_exclude: [.git, .venv, runs]
rsync_filter: [.gitignore]
setup_commands: [bash ~/headsweep/scripts/node.sh install]
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - bash ~/headsweep/scripts/node.sh mlflow
  - ray stop
  # Ray's newer autoscaler takes the head of one's own machines for a worker, and starts one too few.
  - ulimit -n 65536; RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
