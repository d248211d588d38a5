description: Pretrain a modern encoder from scratch; its size and training follow from model.depth
for_pretrained: mlm_continue

task:
  name: mlm
  mask_probability: 0.3
  isolate_documents: true
model:
  type: modernbert
  pretrained: false
  depth: 12
  aspect_ratio: 64
  init: fan_in
data:
  validation_fraction: 0.01
optimizer:
  name: muon
  momentum_warmup: 1000
  head_lr_scale: 0.2 # the embeddings are tied to it
  betas: [0.5, 0.99]
  weight_decay: 0.1
schedule:
  name: wsd
  decay: 0.65
eval:
  every: 250

demo:
  model.depth: 2
  tokenizer.vocab_size: 2000
  data:
    max_length: 32
    validation_fraction: 0.02
  train:
    steps: 400
    batch_size: 32
  eval.every: 200
  log.every: 50
