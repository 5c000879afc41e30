trainer: confhead
data: {path: example, dev_fraction: 0.25}
parameters:
  epochs: 9
  batch_size: 8
  lr: {values: [1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1]}
  tau: {values: [0.02, 0.05, 0.1, 0.2, 0.3]}
  class_weight: {values: [1, 4]}
  widths: {values: [[8], [8, 8], [16, 16]]}
