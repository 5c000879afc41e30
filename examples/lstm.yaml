trainer: lstm.py:LSTM
parameters:
  hidden: {values: [8, 32]}
  lr: {values: [0.003, 0.01, 0.03]}
