seed: 42
demo: false
plugins:
- extensions
callbacks:
- diary
task:
  name: tagger
  first_weight: 2.0
  lower: true
  separator: '|'
model:
  name: ./model
  type: null
  pretrained: true
  revision: null
  trust_remote_code: false
  config:
    classifier_dropout: 0.0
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
  vocab_size: null
  max_records: 1000000
  parse_special_tokens: false
data:
  format: auto
  encoding: utf-8
  header: null
  on_bad_record: skip
  text_field: null
  text_pair_field: null
  source_field: null
  target_field: null
  messages_field: null
  label_field: null
  group_field: null
  train:
  - tagged.jsonl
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
  stop_after: null
  max_minutes: null
  early_stopping: null
stages: {}
optimizer:
  name: rmsprop
  lr: 0.01
  weight_decay: 0.1
  max_grad_norm: 1.0
  alpha: 0.9
  centered: true
schedule:
  name: inverse_power
  warmup: 0.3
  min_lr: 0.0
  power: 0.7
eval:
  every: 0
  max_examples: 2000
  generate_examples: 2
  metrics:
  - length_gap
  - words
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
  best: eval/length_gap
log:
  every: 1
  trackers:
  - auto
  project: null
  samples: false
  model: false
