description: Pretrain BERT on its published corpus, English Wikipedia and BookCorpus
extends: bert_mlm

# Both are plain Parquet: `datasets` runs no loading scripts.
data:
  train:
    - hf://datasets/wikimedia/wikipedia:20231101.en:train
    - hf://datasets/rojagtap/bookcorpus:default:train
  text_field: text

demo:
  data:
    train: null
    text_field: null
