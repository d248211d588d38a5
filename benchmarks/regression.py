"""`text_classification` on scored pairs beside `Trainer`, with its pairs grouped by length. The score is Spearman's.

    python benchmarks/regression.py --train train.csv --held-out validation.csv model.name=NAME --seeds 2

The files have the columns `sentence1`, `sentence2` and `score`. Plain Transformers scores each saved model.
"""

import csv
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from peers import Job, parser_for, race
from scipy.stats import spearmanr


def examples(path: Path, tokenizer: tf.PreTrainedTokenizerBase) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [{**tokenizer(row["sentence1"], row["sentence2"]), "labels": float(row["score"])} for row in rows]


def regression_trainer(job: Job, changes: dict[str, Any]) -> tf.Trainer:
    tokenizer = tf.AutoTokenizer.from_pretrained(job.settings.model.name)
    model = tf.AutoModelForSequenceClassification.from_pretrained(job.settings.model.name, num_labels=1)
    arguments = job.trainer_arguments() | {"train_sampling_strategy": "group_by_length"} | changes
    pairs = examples(Path(job.settings.data.train[0]), tokenizer)
    return tf.Trainer(model, tf.TrainingArguments(**arguments), train_dataset=pairs, processing_class=tokenizer)


@torch.no_grad()
def spearman(held_out: Path, folder: Path) -> float:
    model = tf.AutoModelForSequenceClassification.from_pretrained(folder)
    pairs = examples(held_out, tokenizer := tf.AutoTokenizer.from_pretrained(folder))
    batches = torch.utils.data.DataLoader(pairs, 16, collate_fn=tf.DataCollatorWithPadding(tokenizer))
    scores = torch.cat([model(**batch).logits[:, 0] for batch in batches])
    return spearmanr(scores, [each["labels"] for each in pairs]).statistic


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--held-out", type=Path, required=True)
    options = parser.parse_intermixed_args()
    race(options, "text_classification", regression_trainer, score=partial(spearman, options.held_out))
