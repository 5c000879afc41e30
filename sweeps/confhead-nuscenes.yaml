# headsweep run sweeps/confhead-nuscenes.yaml --set data=PATH/TO/CACHE
name: confhead-nuscenes
description: The full search on nuScenes, starting from the published run.
trainer: confhead
data: {path: nuscenes-cache, dev_fraction: 0.1, dev_limit: 3000}
method: bayes
run_cap: 96
metric: {name: dev_ause, goal: minimize}
early_terminate: {type: hyperband, min_iter: 1, eta: 3}
start_with:
  - {inputs: [features, depth, temporal, radar], widths: [64, 64, 32], tau: 0.1, class_weight: balanced, lr: 1e-3, weight_decay: 1e-4}
parameters:
  epochs: 8
  batch_size: 8
  inputs:
    values:
      - [features, depth, temporal, radar]
      - [features, depth, radar]
      - [features, depth]
  widths: {values: [[64, 64, 32], [32, 32], [64, 64, 64, 32], [128, 64, 32]]}
  tau: {min: 0.03, max: 0.3}
  class_weight: {values: [balanced, 1, 2, 4]}
  lr: {distribution: log_uniform_values, min: 1e-4, max: 1e-2}
  weight_decay: {distribution: log_uniform_values, min: 1e-6, max: 1e-1}
