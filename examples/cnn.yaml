trainer: cnn.py:CNN
method: bayes
run_cap: 16
parameters:
  channels: {values: [8, 16, 32]}
  clip: {min: 0.5, max: 5}
  lr: {distribution: log_uniform_values, min: 1e-2, max: 1}
