from pathlib import Path

import pytest
from support import cli, json_lines, refusal, write_lines

DIRECTION = {"data.source_field": "de", "data.target_field": "en"}
GERMAN, ENGLISH = ['"Ja", sagte er.', "", "Eins\tzwei"], ['"Yes," he said.', "", "One, two"]
PAIRS = [{"source": source, "target": target} for source, target in zip(GERMAN, ENGLISH, strict=True) if source]


def settings(entry, **more):
    return {"recipe": "t5_denoising", "data.train": entry, "data.validation_fraction": 0, **more}


def records(entry, **more):
    return json_lines(cli("records", **settings(entry, **more)).stdout)


@pytest.fixture(autouse=True)
def _files():
    Path("d").mkdir()
    write_lines("d/train.de", GERMAN)
    write_lines("d/train.en", [*ENGLISH, ""])


@pytest.mark.parametrize("entry", ["d", "d/train.*", "d/train.de", "d/train.en", "d/train.en,d/train.de"])
def test_each_pair_is_read_once_in_the_direction_that_was_given(entry):
    write_lines("d/train.fr", ["Oui", "", "Un"])
    assert records(entry, **DIRECTION) == PAIRS


@pytest.mark.parametrize("entry", ["d", "d/train.de,d/train.en"])
def test_the_direction_is_never_guessed(entry):
    write_lines("d/train.de", GERMAN[::-1])
    message = refusal("records", **settings(entry, **{"data.on_bad_record": "skip"}))
    assert "data.source_field=de data.target_field=en, or the two the other way round" in message


def test_a_table_may_be_named_for_a_language():
    write_lines("pairs_de.txt", ["Made in March", "Source Text,Target Text", "a,b"])
    assert records("pairs_de.txt") == [{"source": "a", "target": "b"}]


def test_extensions_may_say_the_direction():
    Path("d/train.de").rename("d/train.src")
    Path("d/train.en").rename("d/train.tgt")
    assert records("d") == PAIRS


def test_files_that_are_out_of_step_or_alone_are_refused():
    assert records("d/train.de", **DIRECTION) == PAIRS
    write_lines("d/train.en", ENGLISH[:2])
    assert "d/train.de:3: d/train.en has no such line" in refusal("records", **settings("d/train.de", **DIRECTION))
    Path("d/train.en").unlink()
    assert "has no train.en beside it" in refusal("records", **settings("d", **DIRECTION))


def test_a_scored_pair_is_left_out_by_either_side():
    write_lines("d/news.de", ["Nein"])
    write_lines("d/news.en", ["No"])
    assert records("d", **DIRECTION, **{"data.test": "d/news.en"}) == PAIRS
