description: Tune a decoder to prefer one answer to another, by DPO, IPO, ORPO or SimPO

task:
  name: preference
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  max_length: 1024
  on_too_long: skip
train:
  epochs: 1
  batch_size: 32
optimizer:
  name: adamw
  lr: 5e-6
schedule:
  name: cosine
  warmup: 0.1
eval:
  every: 500
generation:
  max_new_tokens: 256

demo:
  model:
    type: gpt2
    pretrained: false
    config: {n_embd: 128, n_layer: 2, n_head: 2, n_positions: 128}
  task.loss: orpo # which also teaches the chosen answers, as a model with random weights needs
  task.beta: 1
  tokenizer.vocab_size: 1000
  data:
    max_length: 96
    validation_fraction: 0.1
  train:
    steps: 200
    batch_size: 16
  optimizer.lr: 2e-3
  generation.max_new_tokens: 16
  eval.every: 100
  log.every: 50
