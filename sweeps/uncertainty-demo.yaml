name: uncertainty-demo
description: Where will a small frozen denoiser be wrong? It stands in for a video model.
trainer: uncertainty
data: {path: example, dev_fraction: 0.25}
method: bayes
run_cap: 24
metric: {name: dev_nll, goal: minimize}
early_terminate: {type: hyperband, min_iter: 3, eta: 3}
parameters:
  epochs: 12
  batch_size: 16
  hidden: {values: [16, 32, 64, 128]}
  use_sigma: {values: [false, true]}
  um_min: {values: [-10, -5]}
  um_max: {values: [2, 10]}
  lr: {distribution: log_uniform_values, min: 1e-3, max: 1e-1}
  weight_decay: {distribution: log_uniform_values, min: 1e-5, max: 1e-1}
