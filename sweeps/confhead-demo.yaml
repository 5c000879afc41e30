name: confhead-demo
description: Where is a block matcher wrong on a real stereo pair?
trainer: confhead
data: {path: example, dev_fraction: 0.25}
method: bayes
run_cap: 24
metric: {name: dev_ause, goal: minimize}
early_terminate: {type: hyperband, min_iter: 2, eta: 3}
parameters:
  epochs: 8
  batch_size: 8
  lr: {distribution: log_uniform_values, min: 3e-4, max: 3e-2}
  tau: {min: 0.02, max: 0.3}
  class_weight: {values: [balanced, 1, 2, 4]}
  widths: {values: [[32, 32, 16], [32, 32], [16, 16]]}
