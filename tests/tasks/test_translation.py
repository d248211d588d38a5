import pytest
import torch
import transformers as tf
from support import assert_trains_as_plain_pytorch, cli, load, one_epoch, refusal, roughened, train, write_lines

LETTERS = "▁abcdefgh"
SHAPE = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
SHAPE |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "dropout": 0.0, "attention_dropout": 0.0}
SHAPE |= {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0, "decoder_start_token_id": 2}
PAIRS = [{"source": "ab cd"[: 1 + each % 5], "target": "hg fe"[: 1 + each % 4]} for each in range(21)]


@pytest.fixture
def translator(job):
    def settings(kind):
        tokens = ["<s>", "<pad>", "</s>", "<unk>", *LETTERS]
        if kind == "nllb":
            tokenizer = tf.NllbTokenizer({token: at for at, token in enumerate(tokens)})
        else:
            tokenizer = {"mbart": tf.MBartTokenizer, "mbart50": tf.MBart50Tokenizer}[kind]([(t, -1.0) for t in tokens])
        cls = tf.M2M100ForConditionalGeneration if kind == "nllb" else tf.MBartForConditionalGeneration
        torch.manual_seed(0)
        roughened(cls(cls.config_class(vocab_size=len(tokenizer), **SHAPE))).save_pretrained("base")
        tokenizer.save_pretrained("base")
        return job("bart") | {"model.name": "base", "data.train": write_lines("pairs.jsonl", PAIRS)}

    return settings


@pytest.mark.parametrize(
    ("kind", "source", "target"),
    [("nllb", "deu_Latn", "fra_Latn"), ("mbart", "de_DE", "fr_XX"), ("mbart50", "de_DE", "fr_XX")],
)
def test_each_side_is_marked_with_its_language_in_training_and_after(translator, kind, source, target):
    settings = translator(kind) | {"task.source_lang": source, "task.target_lang": target}
    stock = tf.AutoTokenizer.from_pretrained("base", src_lang=source, tgt_lang=target)
    wanted = stock(PAIRS[0]["source"], text_target=PAIRS[0]["target"])
    assert one_epoch(settings)[0] == {"input_ids": wanted.input_ids, "labels": wanted.labels}

    run = train("run", settings | {"generation.max_new_tokens": 6})
    assert_trains_as_plain_pytorch(run, settings)
    tokenizer = tf.AutoTokenizer.from_pretrained(run.model)
    assert tokenizer(PAIRS[0]["source"], text_target=PAIRS[0]["target"]) == wanted
    output = load(run.model).generate(
        **tokenizer("ab", return_tensors="pt"), max_new_tokens=6, forced_eos_token_id=None
    )
    assert output[0, 0 if kind == "mbart" else 1] == tokenizer.convert_tokens_to_ids(target)
    text = tokenizer.decode([each for each in output[0] if each == 3 or each not in tokenizer.all_special_ids])
    assert cli("generate", run.folder, "--prompt", "ab").stdout == f"{text.strip()}\n"


def test_a_language_is_never_guessed(translator, job):
    settings = translator("nllb")
    assert "Give task.source_lang and task.target_lang" in refusal("prepare", **settings)
    languages = {"task.source_lang": "deu_Latn", "task.target_lang": "fra_Lat"}
    assert "Did you mean fra_Latn?" in refusal("prepare", **settings, **languages)
    assert "marks no languages" in refusal("prepare", **job("t5"), **languages)


def test_metrics_of_different_samples_say_how_many_records_each_has(job):
    settings = job("t5") | {"eval.generate_examples": 2, "generation.max_new_tokens": 2}
    run = train("run", settings | {"data.validation": job("t5", lines=9)["data.train"]})
    assert (run.values("eval/examples")[-1], run.values("eval/generated_examples")[-1]) == (9, 2)
