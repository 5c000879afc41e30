# The settings of the published confhead run.
# headsweep run sweeps/confhead-run1.yaml --set data=PATH/TO/CACHE
name: confhead-run1
trainer: confhead
data:
  path: nuscenes-cache
  dev_fraction: 0.1
  dev_limit: 3000
  align: lidar
  min_depth: 1
  max_depth: 80
  radar: {align: radar, radius: 1}
metric: {name: dev_loss, goal: minimize}
parameters:
  inputs: [features, depth, temporal, radar]
  widths: [64, 64, 32]
  tau: 0.1
  class_weight: balanced
  lr: 1e-3
  weight_decay: 1e-4
  epochs: 8
  batch_size: 8
