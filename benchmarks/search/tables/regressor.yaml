trainer: regressor
data: {path: example, history: 12, horizon: 4, dev_limit: 64}
metric: dev_energy
parameters:
  epochs: 9
  samples_per_epoch: 512
  batch_size: 64
  num_layers: 1
  num_attention_heads: 2
  sample_steps: 4
  p_drop_attn: 0
  lr: {values: [3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1]}
  objective: {values: [flow, ddpm]}
  relative: {values: [true, false]}
  embedding_dim: {values: [8, 16, 32]}
  p_drop_emb: {values: [0, 0.1, 0.3]}
