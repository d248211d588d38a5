description: Teach T5 to turn noisy text into clean text, from pairs
extends: seq2seq

optimizer:
  name: adafactor
  lr: 1e-3
  max_grad_norm: 0
schedule:
  name: constant
