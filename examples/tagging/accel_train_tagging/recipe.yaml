description: Tag each word of a text with a pretrained encoder, as in named-entity recognition

task:
  name: tagging
model:
  name: google-bert/bert-base-cased
data:
  max_length: 256
train:
  epochs: 3
  batch_size: 32
optimizer:
  lr: 5e-5
  weight_decay: 0.01
schedule:
  warmup: 0.1

demo:
  model:
    type: bert
    pretrained: false
    config: {hidden_size: 64, num_hidden_layers: 2, num_attention_heads: 2, intermediate_size: 128}
  tokenizer.vocab_size: 250
  data.validation_fraction: 0.1
  train:
    epochs: 10
    batch_size: 16
  optimizer.lr: 3e-3
  eval:
    every: 40
    metrics: [entity_f1]
