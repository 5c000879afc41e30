name: NAME
trainer: trainer.py:Classifier
data: {path: data.csv, dev_fraction: 0.2}  # Replace the simulated data.csv with your table.
method: bayes
run_cap: 16
parameters:
  epochs: 10
  hidden: {values: [16, 64, 256]}
  dropout: {min: 0, max: 0.5}
  lr: {distribution: log_uniform_values, min: 1e-3, max: 1e-1}
