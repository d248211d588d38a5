description: Tune a decoder to follow instructions, on chats or on prompts and responses

task:
  name: chat
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  max_length: 1024
  on_too_long: skip
train:
  epochs: 2
  batch_size: 32
optimizer:
  name: adamw
  lr: 2e-5
schedule:
  name: cosine
  warmup: 0.03
eval:
  every: 500
generation:
  max_new_tokens: 256

demo:
  model:
    type: gpt2
    pretrained: false
    config: {n_embd: 128, n_layer: 2, n_head: 2, n_positions: 128, embd_pdrop: 0, attn_pdrop: 0, resid_pdrop: 0}
  tokenizer.vocab_size: 1000
  data.max_length: 96
  train:
    steps: 300
    batch_size: 16
  optimizer.lr: 2e-3
  schedule.warmup: 0.1
  generation.max_new_tokens: 32
  eval.every: 100
  log.every: 50
