import pytest
from transformers import AutoTokenizer

from accel_train.data.ragged import Ragged
from accel_train.data.records import Record
from accel_train.data.tokens.encoding import Encoder
from accel_train.errors import UserError

pytestmark = pytest.mark.quick


def records(*values):
    return [Record({"text": value}, f"file:{number}") for number, value in enumerate(values, 1)]


@pytest.mark.parametrize("kind", ["bert", "roberta", "gpt2", "t5"])
def test_text_cannot_spell_a_special_token_unless_allowed(tiny, kind):
    tokenizer = AutoTokenizer.from_pretrained(tiny(kind))
    text = f"the {tokenizer.sep_token or tokenizer.eos_token} is {tokenizer.pad_token}"
    strict, lenient = (Encoder(tokenizer, parse_special_tokens=parse) for parse in (False, True))
    assert not set(strict.ids(text)) & (set(strict.special_ids) - {tokenizer.unk_token_id if kind != "gpt2" else None})
    assert lenient.ids(text) == tokenizer(text, add_special_tokens=False).input_ids
    assert strict.key != lenient.key


@pytest.mark.parametrize("kind", ["bert", "roberta", "gpt2", "t5"])
@pytest.mark.parametrize("texts", [["the value"], ["the value", "of a class"]])
def test_a_frame_is_the_tokenizers_own(tiny, kind, texts):
    tokenizer = AutoTokenizer.from_pretrained(tiny(kind))
    encoder, expected = Encoder(tokenizer, parse_special_tokens=False), tokenizer(*texts, return_token_type_ids=True)
    rows, frame = [Ragged.of([encoder.ids(text)]) for text in texts], encoder.frame(len(texts))
    assert frame.around(*rows).tolist() == [expected.input_ids]
    assert frame.token_types(*rows).tolist() == [expected.token_type_ids]


def test_truncation_saved_in_a_tokenizer_cuts_nothing(tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny("bert"))
    tokenizer.backend_tokenizer.enable_truncation(4)
    assert len(Encoder(tokenizer, parse_special_tokens=False).ids("the " * 20)) == 20


def test_ids_pass_through_if_they_are_in_the_vocabulary(tiny):
    encoder = Encoder(AutoTokenizer.from_pretrained(tiny("bert")), parse_special_tokens=False)
    assert encoder.column(records([7, 8], "the", []), "text").tolist() == [[7, 8], encoder.ids("the"), []]
    with pytest.raises(UserError, match="file:2: token id 600"):
        encoder.column(records([599], [600]), "text")
