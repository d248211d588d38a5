description: Pretrain T5 from scratch on plain text

task:
  name: span_corruption
model:
  name: google-t5/t5-base
  pretrained: false
data:
  max_length: 512
  validation_fraction: 0.001
train:
  steps: 65536
  batch_size: 128
# T5's weights start at very different scales, so each tensor's rate has to follow its own.
optimizer:
  name: adafactor
  lr: 0.01
  scale_parameter: true
schedule:
  name: cosine
  warmup: 0.1
eval:
  every: 1000

demo:
  model:
    type: t5
    config: {d_model: 128, d_kv: 32, d_ff: 256, num_heads: 4, num_layers: 2, num_decoder_layers: 2, dropout_rate: 0}
  tokenizer.vocab_size: 2000
  data:
    max_length: 24
    validation_fraction: 0.02
  train:
    steps: 500
    batch_size: 32
  optimizer.lr: 0.03
  generation.max_new_tokens: 8
  eval.every: 250
  log.every: 50
