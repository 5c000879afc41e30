trainer: backbone.py:Backbone
parameters:
  epochs: 3
  lr: {values: [0.001, 0.01]}
