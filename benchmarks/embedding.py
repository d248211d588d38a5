"""The recipe `embedding` beside sentence-transformers' trainer, with in-batch negatives.

    python benchmarks/embedding.py --train pairs.jsonl data.max_records=1024
    python benchmarks/embedding.py --train pairs.jsonl data.max_records=1024 train.batch_size=512 --peer tokens=4096

The file is JSON lines of two texts, the anchor first. With `tokens` or `texts`, the peer takes its cached loss, in
passes of that size.
"""

from typing import Any

import datasets
import sentence_transformers as st
import transformers as tf
from peers import Job, parser_for, race
from sentence_transformers.sentence_transformer import losses


def embedding_trainer(job: Job, changes: dict[str, Any]) -> tf.Trainer:
    data, model = job.settings.data, st.SentenceTransformer(job.settings.model.name, device=str(job.hardware.device))
    model.max_seq_length = data.max_length
    pairs = datasets.Dataset.from_json(str(data.train[0]), cache_dir=job.folder / "cache")
    passes = {"mini_batch_num_tokens": changes.pop("tokens", None), "mini_batch_size": changes.pop("texts", None)}
    if passes := {key: size for key, size in passes.items() if size}:
        loss = losses.CachedMultipleNegativesRankingLoss(model, **passes)
    else:
        loss = losses.MultipleNegativesRankingLoss(model)
    arguments = st.SentenceTransformerTrainingArguments(**job.trainer_arguments() | changes)
    return st.SentenceTransformerTrainer(model, arguments, pairs.take(data.max_records or len(pairs)), loss=loss)


if __name__ == "__main__":
    race(parser_for(__doc__).parse_intermixed_args(), "embedding", embedding_trainer)
