"""The recipe `token_classification` beside `Trainer`, with its sentences grouped by length. The score is entities' F1.

    python benchmarks/tagging.py --train train.conll --held-out validation.conll model.name=NAME --seeds 2

The files have a word and its tag on each line. Plain Transformers tags the held-out file with each saved model.
"""

from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from peers import Job, parser_for, race

from accel_train.data.tags import entities_of


def sentences(path: Path) -> list[tuple[list[str], list[str]]]:
    lines = (line.split() for line in path.read_text("utf-8").split("\n"))
    groups = [list(group) for is_sentence, group in groupby(lines, bool) if is_sentence]
    return [([line[0] for line in group], [line[-1] for line in group]) for group in groups]


def first_tokens(encoded: tf.BatchEncoding) -> dict[int, int]:
    """Returns the place of each word's first token."""
    return {word: place for place, word in reversed(list(enumerate(encoded.word_ids()))) if word is not None}


def tagging_trainer(job: Job, changes: dict[str, Any]) -> tf.Trainer:
    name, tagged = job.settings.model.name, sentences(Path(job.settings.data.train[0]))
    tokenizer, names = tf.AutoTokenizer.from_pretrained(name), sorted({tag for _, tags in tagged for tag in tags})

    def example(words: list[str], tags: list[str]) -> dict[str, Any]:
        encoded = tokenizer(words, is_split_into_words=True, truncation=True, max_length=job.settings.data.max_length)
        labels = {place: names.index(tags[word]) for word, place in first_tokens(encoded).items()}
        return {**encoded, "labels": [labels.get(place, -100) for place in range(len(encoded.input_ids))]}

    model = tf.AutoModelForTokenClassification.from_pretrained(name, id2label=dict(enumerate(names)))
    arguments = job.trainer_arguments() | {"train_sampling_strategy": "group_by_length"} | changes
    collator, examples = tf.DataCollatorForTokenClassification(tokenizer), [example(*each) for each in tagged]
    return tf.Trainer(model, tf.TrainingArguments(**arguments), collator, examples, processing_class=tokenizer)


@torch.no_grad()
def entity_f1(held_out: Path, folder: Path) -> float:
    model = tf.AutoModelForTokenClassification.from_pretrained(folder)
    tokenizer, right, total = tf.AutoTokenizer.from_pretrained(folder), 0, 0
    for words, tags in sentences(held_out):
        encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        classes = model(**encoded).logits[0].argmax(1).tolist()
        guesses = {word: model.config.id2label[classes[place]] for word, place in first_tokens(encoded).items()}
        found, wanted = entities_of([guesses.get(word, "O") for word in range(len(words))]), entities_of(tags)
        right, total = right + len({*found} & {*wanted}), total + len(found) + len(wanted)
    return 2 * right / total


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--held-out", type=Path, required=True)
    options = parser.parse_intermixed_args()
    race(options, "token_classification", tagging_trainer, score=partial(entity_f1, options.held_out))
