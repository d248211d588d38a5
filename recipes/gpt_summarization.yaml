description: Teach a decoder to summarize

task:
  name: summarization
model:
  name: openai-community/openai-gpt
data:
  max_length: 512
  max_target_length: 111
train:
  epochs: 20
  batch_size: 64
stages:
  adapt:
    share: 0 # the paper gave it half
    task.loss_on: all
  finetune:
    task.loss_on: summary
optimizer:
  name: adamw
  lr: 6.25e-5
  weight_decay: 0.01
schedule:
  name: linear
  warmup: 0.002
eval:
  every: 2000
  max_examples: 500
  generate_examples: 500
generation:
  num_beams: 3
  top_k: 10 # with do_sample=true
  max_new_tokens: 110
  no_repeat_ngram_size: 3
checkpoint:
  every: 2000
log:
  every: 100

demo:
  model:
    type: openai-gpt
    pretrained: false
    config: {n_embd: 128, n_layer: 2, n_head: 2, n_positions: 128}
  tokenizer.vocab_size: 2000
  data:
    max_length: 64
    max_target_length: 32
  train:
    steps: 400
    batch_size: 16
  stages.adapt.share: 0.5
  optimizer.lr: 2e-3
  schedule.warmup: 0.1
  generation.max_new_tokens: 31
  eval.every: 200
  log.every: 50
