description: Tune an encoder's sentence embeddings on pairs of texts, with a contrastive loss

plugins: [./contrastive.py]
task:
  name: contrastive
model:
  name: sentence-transformers/all-MiniLM-L6-v2
data:
  max_length: 128
train:
  epochs: 1
  batch_size: 64
optimizer:
  lr: 2e-5
schedule:
  warmup: 0.1

demo:
  model:
    type: bert
    pretrained: false
    config: {hidden_size: 64, num_hidden_layers: 1, num_attention_heads: 2, intermediate_size: 128}
  tokenizer.vocab_size: 200
  data.validation_fraction: 0.15
  train:
    epochs: 10
    batch_size: 32
  optimizer.lr: 3e-3
  eval.every: 20
