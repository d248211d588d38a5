from collections import Counter
from pathlib import Path

import pytest
from support import cli, json_lines, one_epoch, preview, refusal, write_lines
from transformers import AutoTokenizer


def original(example):
    return [
        given if label == -100 else label for given, label in zip(example["input_ids"], example["labels"], strict=True)
    ]


@pytest.fixture
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny("bert"))


@pytest.mark.parametrize("length", [3, 32, 512])
def test_blocks_are_framed_and_lose_no_text(job, tokenizer, length):
    settings = job("bert", lines=12) | {"data.max_length": length}
    blocks = [original(example) for example in one_epoch(settings)]
    assert {(block[0], block[-1]) for block in blocks} == {(tokenizer.cls_token_id, tokenizer.sep_token_id)}
    assert {len(block) for block in blocks[:-1]} <= {length}
    joined = " [SEP] ".join(Path(settings["data.train"]).read_text("utf-8").splitlines())
    assert [token for block in blocks for token in block[1:-1]] == tokenizer(joined, add_special_tokens=False).input_ids


def test_a_fixed_count_of_ordinary_tokens_is_masked_80_10_10(job, tokenizer):
    special, fates, places = set(tokenizer.all_special_ids), Counter(), Counter()
    for example in one_epoch(job("bert", lines=600) | {"data.max_length": 64}):
        pairs = enumerate(zip(example["input_ids"], example["labels"], strict=True))
        chosen = {place: pair for place, pair in pairs if pair[1] != -100}
        assert len(chosen) == max(1, round(0.15 * sum(token not in special for token in original(example))))
        for given, label in chosen.values():
            assert label not in special
            assert given == tokenizer.mask_token_id or given not in special
            fates["mask" if given == tokenizer.mask_token_id else "same" if given == label else "random"] += 1
        places.update(list(chosen))
    shares = {fate: count / fates.total() for fate, count in fates.items()}
    assert shares == pytest.approx({"mask": 0.8, "random": 0.1, "same": 0.1}, abs=0.02)
    assert len(places) == 62
    assert max(places.values()) < 2 * min(places.values())


@pytest.mark.quick
def test_masks_are_fresh_each_epoch_and_independent_of_the_batch(job):
    settings = job("bert", lines=10) | {"data.shuffle": False, "train.steps": None, "train.epochs": 2}
    examples = preview(settings)
    first, second = examples[: len(examples) // 2], examples[len(examples) // 2 :]
    assert list(map(original, first)) == list(map(original, second))
    assert all(one != other for one, other in zip(first[:-1], second[:-1], strict=True))
    assert preview(settings | {"train.batch_size": 2}) == examples
    assert preview(settings | {"seed": 1}) != examples


def test_whole_words_are_masked_together(job, tokenizer):
    chosen = total = 0
    for example in one_epoch(job("bert", lines=300) | {"task.whole_word": True, "data.max_length": 64}):
        pieces, masked = tokenizer.convert_ids_to_tokens(original(example)), [x != -100 for x in example["labels"]]
        assert all(
            masked[place] == masked[place - 1] for place in range(2, len(pieces)) if pieces[place].startswith("##")
        )
        chosen, total = chosen + sum(masked), total + len(pieces) - pieces.count("[SEP]") - 1
    assert chosen / total == pytest.approx(0.15, abs=0.01)


def test_isolated_documents_restart_their_positions(job):
    settings = job("bert") | {"data.train": write_lines("a.txt", ["the the", "a", "the a the"]), "data.max_length": 9}
    assert one_epoch(settings | {"task.isolate_documents": True})[0]["position_ids"] == [0, 1, 2, 3, 0, 1, 0, 1, 2]


def test_the_second_stage_has_long_blocks(job):
    settings = job("bert", lines=200) | {"train.steps": 10, "train.batch_size": 1, "data.shuffle": False}
    del settings["stages"], settings["data.max_length"]
    assert [len(example["input_ids"]) for example in preview(settings)] == [128] * 9 + [512]


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_generate_fills_masks_as_the_stock_pipeline_does(tiny, kind):
    from transformers import pipeline

    fill = pipeline("fill-mask", str(tiny(kind)))
    word = fill(f"The{fill.tokenizer.mask_token} IS here")[0]["token_str"].strip().removeprefix("##")
    arguments = ("generate", tiny(kind), "recipe=mlm_continue", "data.max_length=32", "--json", "--prompt")
    assert json_lines(cli(*arguments, "The [MASK] IS here").stdout)[0]["output"] == f"The {word} IS here"
    assert "Put [MASK]" in refusal(*arguments, "no gap")
