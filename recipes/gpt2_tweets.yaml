description: Teach GPT-2 to tweet, from twint output or an X archive
extends: causal_lm

task:
  bos_token: <|startoftweet|>
  eos_token: <|endoftweet|>
  unk_token: <|unk|>
data:
  max_length: 64
