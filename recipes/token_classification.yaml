description: Tag each word of a text, as in named-entity recognition, with a pretrained encoder

task:
  name: token_classification
model:
  name: google-bert/bert-base-cased
data:
  max_length: 256
train:
  epochs: 3
  batch_size: 16
optimizer:
  name: adamw
  lr: 5e-5
  weight_decay: 0.01
schedule:
  name: linear
  warmup: 0.1
eval:
  every: epoch
  max_examples: null
  generate_examples: 10000
checkpoint:
  every: epoch

demo:
  model:
    type: bert
    pretrained: false
    config: {hidden_size: 64, num_hidden_layers: 2, num_attention_heads: 2, intermediate_size: 128}
  tokenizer.vocab_size: 2000
  data:
    max_length: 64
    validation_fraction: 0.1
  train.epochs: 4
  optimizer.lr: 2e-3
  log.every: 50
