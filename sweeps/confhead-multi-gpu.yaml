# Each group has two data-parallel workers: a GPU each with NCCL, or CPUs with gloo where there is no GPU.
# For your own data, add: --set data=PATH
name: confhead-multi-gpu
trainer: confhead
data: {path: example, dev_fraction: 0.25}
method: grid
resources: {workers: 2, gpus_per_worker: auto, groups: auto, pack: auto}
parameters:
  epochs: 4
  batch_size: 16  # across both workers
  widths: [32, 32]
  lr: {values: [1e-3, 3e-3]}
  tau: {values: [0.05, 0.1]}
  class_weight: {values: [balanced, 1]}
