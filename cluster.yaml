# headsweep on AWS.
# TEMPLATE: `headsweep cluster init aws` makes what this file needs, and writes a copy with each value marked EDIT filled in.
#   ray up cluster.yaml
#   headsweep submit sweeps/confhead-demo.yaml --cluster cluster.yaml
#   headsweep ui --cluster cluster.yaml

cluster_name: headsweep  # the head's role may only launch and end machines under this name
provider:
  type: aws
  region: us-west-2  # EDIT
  cache_stopped_nodes: false
initialization_commands:  # results outlive `ray down` in this bucket
  - echo 'export HEADSWEEP_STORAGE=s3://YOUR-BUCKET/headsweep' > ~/.headsweep-settings  # EDIT
available_node_types:
  gpu_worker:
    node_config:
      SecurityGroupIds: &group [sg-00000000000000000]  # EDIT
      ImageId: &image ami-00000000000000000  # EDIT
      InstanceType: g6.12xlarge  # EDIT
      InstanceMarketOptions: {MarketType: spot}  # delete this line for on-demand workers
      IamInstanceProfile: {Name: YOUR-WORKER-ROLE}  # EDIT
      BlockDeviceMappings: &disk  # holds a copy of any s3:// data
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500, VolumeType: gp3, Encrypted: true}}
    resources: {}
    min_workers: 0
    max_workers: 4
  head:
    node_config:
      SecurityGroupIds: *group
      ImageId: *image
      InstanceType: m6i.2xlarge
      IamInstanceProfile: {Name: YOUR-HEAD-ROLE}  # EDIT
      BlockDeviceMappings: *disk
    resources: {CPU: 0}  # it searches and mirrors, and never trains
    max_workers: 0
head_node_type: head
max_workers: 4
idle_timeout_minutes: 5
upscaling_speed: 100
auth: {ssh_user: ubuntu}

# From here on, cluster-own.yaml is the same. Versions are pinned in constraints.txt.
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
