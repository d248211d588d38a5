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
    config:
      n_embd: 128
      n_layer: 2
      n_head: 2
      n_positions: 128
      embd_pdrop: 0
      attn_pdrop: 0
      resid_pdrop: 0
      initializer_range: 0.07
  tokenizer.vocab_size: 1000
  data:
    max_length: 32
    max_target_length: 28
  train:
    steps: 600
    batch_size: 16
  optimizer:
    lr: 2e-3
    betas: [0.9, 0.98]
  schedule.warmup: 0.1
  generation.max_new_tokens: 27
  eval.every: 300
  log.every: 50
