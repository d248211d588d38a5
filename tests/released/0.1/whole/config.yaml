seed: 42
demo: false
plugins: []
callbacks: []
task:
  name: mlm
  mask_probability: 0.15
  whole_word: false
  isolate_documents: false
model:
  name: null
  type: bert
  pretrained: false
  revision: null
  trust_remote_code: false
  config:
    hidden_size: 8
    num_hidden_layers: 1
    num_attention_heads: 2
    intermediate_size: 8
    max_position_embeddings: 16
    hidden_dropout_prob: 0
    attention_probs_dropout_prob: 0
  freeze: []
  lora:
    rank: null
    alpha: null
    dropout: 0.0
    target_modules:
    - all-linear
    use_rslora: false
tokenizer:
  name: null
  vocab_size: 50
  max_records: 1000000
  parse_special_tokens: false
data:
  format: auto
  encoding: utf-8
  header: null
  on_bad_record: stop
  text_field: null
  text_pair_field: null
  source_field: null
  target_field: null
  messages_field: null
  label_field: null
  group_field: null
  train:
  - text.txt
  weights: []
  validation: []
  test: []
  validation_fraction: 0.2
  max_records: null
  max_length: 12
  max_target_length: 128
  on_too_long: truncate
  shuffle: true
  cache_dir: null
train:
  steps: 5
  epochs: null
  batch_size: 4
  micro_batch_size: auto
  precision: fp32
  fast_path: auto
  compile: auto
  gradient_checkpointing: false
  stop_after: 2
  max_minutes: null
  early_stopping: null
stages:
  short:
    share: 0.9
  long:
    share: null
    data:
      max_length: 12
optimizer:
  name: adamw
  lr: 0.05
  weight_decay: 0.01
  max_grad_norm: 1.0
  betas:
  - 0.9
  - 0.999
  eps: 0.0001
schedule:
  name: linear
  warmup: 0.01
  min_lr: 0.0
eval:
  every: 1000
  max_examples: 2000
  generate_examples: 0
  metrics: []
generation:
  max_new_tokens: 64
  min_new_tokens: 0
  no_repeat_ngram_size: 0
  repetition_penalty: 1.0
  do_sample: false
  num_beams: 1
  length_penalty: 1.0
  temperature: 1.0
  top_k: 50
  top_p: 1.0
checkpoint:
  every: 1000
  minutes: 30.0
  keep: 2
  best: null
log:
  every: 1
  trackers:
  - auto
  project: null
  samples: false
  model: false
