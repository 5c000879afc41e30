trainer: line.py:Line
parameters:
  lr: {values: [0.001, 0.01, 0.1]}
