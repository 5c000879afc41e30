trainer: uncertainty
data: {path: example, dev_fraction: 0.25}
parameters:
  epochs: 9
  lr: {values: [3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1]}
  weight_decay: {values: [1e-4, 1e-2, 1e-1]}
  hidden: {values: [4, 16, 64]}
  um_min: {values: [-10, -3]}
  batch_size: {values: [16, 64]}
