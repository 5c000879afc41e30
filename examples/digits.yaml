trainer: digits.py:Digits
data: example  # or a path, which the trainer finds in self.data.path
method: bayes
run_cap: 16
parameters:
  hidden: {values: [16, 64, 256]}
  dropout: {min: 0, max: 0.5}
  lr: {distribution: log_uniform_values, min: 1e-4, max: 1e-1}
