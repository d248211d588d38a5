description: Continue any pretrained encoder on new text

task:
  name: mlm
model:
  name: google-bert/bert-base-uncased
data:
  max_length: 512
train:
  epochs: 1
  batch_size: 32
optimizer:
  name: adamw
  lr: 5e-5
  weight_decay: 0.01
schedule:
  name: linear
  warmup: 0.01
eval:
  every: 1000

demo:
  model.name: distilbert/distilbert-base-uncased
  data.max_length: 64
  train:
    steps: 30
    batch_size: 8
  eval.max_examples: 32
