description: Train any decoder on any text

task:
  name: causal_lm
model:
  name: openai-community/gpt2
data:
  max_length: 512
train:
  epochs: 3
  batch_size: 32
optimizer:
  name: adamw
  lr: 5e-5
schedule:
  name: linear
eval:
  every: 1000
generation:
  do_sample: true
  max_new_tokens: 100

demo:
  model:
    type: gpt2
    pretrained: false
    config: {n_embd: 128, n_layer: 2, n_head: 2, n_positions: 128}
  tokenizer.vocab_size: 2000
  data.max_length: 64
  train:
    steps: 300
    batch_size: 16
  optimizer.lr: 3e-3
  schedule.warmup: 0.1
  generation.top_k: 10
  eval.every: 100
  log.every: 50
