description: Turn texts into vectors for search, from pairs, triplets or scored pairs

task:
  name: embedding
model:
  name: sentence-transformers/all-MiniLM-L6-v2
tokenizer:
  parse_special_tokens: true # as sentence-transformers reads "title [SEP] abstract"
data:
  max_length: 256
train:
  epochs: 1
  batch_size: 64
optimizer:
  name: adamw
  lr: 2e-5
schedule:
  name: linear
  warmup: 0.1
eval:
  every: 500

demo:
  model:
    type: bert
    pretrained: false
    config: {hidden_size: 64, num_hidden_layers: 2, num_attention_heads: 2, intermediate_size: 128}
  tokenizer.vocab_size: 2000
  data:
    max_length: 256
    validation_fraction: 0.1
  train:
    epochs: 8
    batch_size: 32
  optimizer.lr: 2e-3
  eval.every: epoch
  log.every: 25
