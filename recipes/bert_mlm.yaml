description: Pretrain BERT from scratch, with a new tokenizer
for_pretrained: mlm_continue

task:
  name: mlm
model:
  name: google-bert/bert-base-uncased
  pretrained: false
tokenizer:
  vocab_size: 32000
data:
  max_length: 128
  validation_fraction: 0.001
train:
  steps: 1000000
  batch_size: 256
# Attention costs the square of the length, so long blocks come only at the end, to learn the later positions.
stages:
  short:
    share: 0.9
  long:
    data.max_length: 512
optimizer:
  name: adamw
  lr: 1e-4
  weight_decay: 0.01
schedule:
  name: linear
  warmup: 0.01
eval:
  every: 1000

demo:
  model:
    type: bert
    config:
      hidden_size: 128
      num_hidden_layers: 2
      num_attention_heads: 4
      intermediate_size: 256
      max_position_embeddings: 64
      hidden_dropout_prob: 0
      attention_probs_dropout_prob: 0
      initializer_range: 0.07 # at BERT's 0.02, so narrow a model learns only word frequencies in a minute
  task.mask_probability: 0.25
  tokenizer.vocab_size: 2000
  data:
    max_length: 16
    validation_fraction: 0.02
  train:
    steps: 1500
    batch_size: 96
  stages.long.data.max_length: 24
  optimizer:
    lr: 3e-3
    betas: [0.9, 0.98]
  schedule.warmup: 0.1
  eval.every: 500
  log.every: 50
