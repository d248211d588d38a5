"""The recipe `dpo` beside TRL's `DPOTrainer`, which also scores the reference once, and groups its pairs by length.

    python benchmarks/dpo.py --train preferences.jsonl train.epochs=3 data.max_records=128

The file is JSON lines with `instruction`, `input`, `chosen` and `rejected`. Pairs with equal answers are left out.
"""

import json
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers as tf
import trl
from peers import Job, parser_for, race


def pair_of(row: dict[str, str], tokenizer: tf.PreTrainedTokenizerBase) -> dict[str, Any]:
    prompt = [{"role": "user", "content": "\n\n".join(filter(None, [row["instruction"], row["input"]]))}]
    answers = {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
    length = max(len(tokenizer.apply_chat_template(prompt + each)["input_ids"]) for each in answers.values())
    return {"prompt": prompt, **answers, "length": length}


def dpo_trainer(job: Job, changes: dict[str, Any]) -> tf.Trainer:
    name, data = job.settings.model.name, job.settings.data
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    rows = map(json.loads, Path(data.train[0]).read_text("utf-8").splitlines())
    pairs = [pair_of(row, tokenizer) for row in rows if row["chosen"] != row["rejected"]][: data.max_records]
    best: dict[str, Any] = {"precompute_ref_log_probs": True, "train_sampling_strategy": "group_by_length"}
    best["gradient_checkpointing"] = False  # TRL turns it on, which trades time for memory
    arguments = trl.DPOConfig(**job.trainer_arguments() | best | changes, remove_unused_columns=False)
    model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return trl.DPOTrainer(model, None, arguments, None, datasets.Dataset.from_list(pairs), processing_class=tokenizer)


if __name__ == "__main__":
    race(parser_for(__doc__).parse_intermixed_args(), "dpo", dpo_trainer, "data.on_bad_record=skip")
