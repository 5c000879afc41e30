description: Heads on a frozen DINOv2, for 400 handwritten digits. It downloads the backbone, 88 MB.
trainer: probe
data: {path: example, backbone: facebook/dinov2-small, dev_fraction: 0.3}
method: bayes
run_cap: 24
parameters:
  epochs: 20
  layer: {values: [3, 6, 9, 12]}
  pooling: {values: [cls, mean, both]}
  widths: {values: [[], [128]]}
  lr: {distribution: log_uniform_values, min: 3e-4, max: 1e-2}
