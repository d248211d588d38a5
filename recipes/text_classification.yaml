description: Label texts or pairs of texts with a pretrained encoder

task:
  name: classification
model:
  name: google-bert/bert-base-uncased
data:
  max_length: 256
  stratify: true
train:
  epochs: 3
  batch_size: 32
optimizer:
  name: adamw
  lr: 2e-5
  weight_decay: 0.01
schedule:
  name: linear
  warmup: 0.1
eval:
  every: epoch
  max_examples: null
checkpoint:
  every: epoch

demo:
  model:
    type: bert
    pretrained: false
    config: {hidden_size: 64, num_hidden_layers: 2, num_attention_heads: 2, intermediate_size: 128}
  tokenizer.vocab_size: 2000
  data:
    max_length: 128
    validation_fraction: 0.1
  train:
    epochs: 4
    batch_size: 16
  optimizer.lr: 1e-3
  log.every: 50
