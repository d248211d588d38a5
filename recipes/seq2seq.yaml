description: Train any encoder-decoder on pairs of texts

task:
  name: seq2seq
seed: 23
model:
  name: google/flan-t5-base
data:
  max_length: 256
  max_target_length: 64
train:
  epochs: 2
  batch_size: 32
optimizer:
  name: adamw
  lr: 1e-4
schedule:
  name: linear
eval:
  every: epoch
generation:
  max_new_tokens: 64
checkpoint:
  every: epoch
  best: eval/loss

demo:
  model:
    type: t5
    pretrained: false
    config: {d_model: 128, d_kv: 32, d_ff: 256, num_heads: 4, num_layers: 2, num_decoder_layers: 2, dropout_rate: 0}
  tokenizer.vocab_size: 1000
  train:
    steps: 700
    batch_size: 16
  # The demo starts from random weights, whose scales differ widely, so each tensor's rate follows its own.
  optimizer:
    name: adafactor
    lr: 0.02
    scale_parameter: true
    max_grad_norm: 0
  schedule.name: constant
  eval:
    every: 350
    generate_examples: 32
  log.every: 50
