name: regressor-demo
description: Where will a simulated ball be in the next 8 steps, as it bounces around a box?
trainer: regressor
data: {path: example, series: bounces, history: 2, horizon: 8, dev_limit: 96}
method: grid
metric: {name: dev_energy, goal: minimize}
early_terminate: {type: hyperband, min_iter: 2, eta: 2}
parameters:
  epochs: 4
  samples_per_epoch: 5120
  batch_size: 64
  num_layers: 2
  embedding_dim: 32
  num_attention_heads: 2
  sample_steps: 5
  p_drop_emb: 0
  p_drop_attn: 0
  objective: {values: [flow, ddpm]}
  relative: {values: [true, false]}
  lr: {values: [5e-3, 1e-2]}
