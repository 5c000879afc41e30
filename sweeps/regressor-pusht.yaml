# headsweep run sweeps/regressor-pusht.yaml --set data.path=PATH/TO/pusht.zarr
name: regressor-pusht
description: The next 16 actions of the human Push-T demonstrations, from the last 2 states.
trainer: regressor
data:
  path: pusht.zarr
  observations: [state]
  targets: [action]
  history: 2
  horizon: 16
  dev_limit: 1024
method: grid
metric: {name: dev_ade, goal: minimize}
early_terminate: {type: hyperband, min_iter: 3, eta: 3}
parameters:
  epochs: 16
  batch_size: 128
  num_layers: 2
  embedding_dim: 64
  num_attention_heads: 4
  norm_first: true
  p_drop_emb: 0
  p_drop_attn: 0
  sample_steps: 5
  relative: {values: [true, false]}
  lr: {values: [1e-3, 3e-3]}
