description: Pretrain a modern decoder from scratch; its size and training follow from model.depth
for_pretrained: causal_lm

task:
  name: causal_lm
  isolate_documents: true
model:
  type: nanochat
  pretrained: false
  depth: 12
  aspect_ratio: 64
  init: fan_in
data:
  validation_fraction: 0.01
optimizer:
  name: muon
  momentum_warmup: 1000
  embedding_lr_scale: 30
  head_lr_scale: 0.8
  betas: [0.5, 0.99]
  weight_decay: 0.1
schedule:
  name: wsd
  decay: 0.65
eval:
  every: 250
generation:
  do_sample: true
  max_new_tokens: 100

demo:
  model.depth: 2
  tokenizer.vocab_size: 2000
  data.max_length: 64
  train:
    steps: 200
    batch_size: 16
  generation.top_k: 10
  eval.every: 100
  log.every: 50
