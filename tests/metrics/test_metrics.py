import random
import subprocess
import sys

import evaluate
import numpy as np
import pytest
from nltk import edit_distance as plain_edit_distance
from rouge_score.rouge_scorer import RougeScorer

from accel_train.errors import UserError
from accel_train.metrics.rouge import first_words, sentence_lines, words
from accel_train.metrics.scorers import (
    LOWER_IS_BETTER,
    class_scores,
    edit_distance,
    has_known_sign,
    load_metric,
    sign_of,
)
from accel_train.registry import METRICS

pytestmark = pytest.mark.quick

KINDS = ["rouge1", "rouge2", "rougeL", "rougeLsum"]
ENGLISH = [
    ("The runners were running quickly.\nIt rained.", "It was raining!\nA runner runs quickly, didn't he?"),
    ("U.S. prices rose 3.5% — “snake_case” ½ of £20…", "Prices in the U.S. are rising by 3.5 (snake case, 20) ❤️"),
    ("", "Nothing was said"),
    ("?!", ""),
]


@pytest.fixture(autouse=True)
def own_caches(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate.config, "HF_METRICS_CACHE", str(tmp_path / "metrics"))


@pytest.fixture
def script(tmp_path_factory, monkeypatch):
    """script(name, expression) -> the path of an `evaluate` module that returns the expression."""
    modules = tmp_path_factory.getbasetemp() / "evaluate_modules_cache"  # one a process: it goes on sys.path
    load = evaluate.loading.init_dynamic_modules
    monkeypatch.setattr(evaluate.loading, "init_dynamic_modules", lambda: load(hf_modules_cache=modules))

    def write(name, expression, kind="string"):
        path = tmp_path_factory.mktemp("script") / f"{name}.py"
        path.write_text(
            "import datasets\n"
            "import evaluate\n"
            "class Own(evaluate.Metric):\n"
            "    def _info(self):\n"
            f"        value = datasets.Value({kind!r})\n"
            "        return evaluate.MetricInfo('', '', datasets.Features(predictions=value, references=value))\n"
            "    def _compute(self, predictions, references, scale=1):\n"
            f"        return {expression}\n"
        )
        return str(path)

    return write


def test_rouge_is_that_of_rouge_score_on_english():
    stock = [RougeScorer(KINDS, use_stemmer=True).score(reference, output) for output, reference in ENGLISH]
    expected = {
        kind + suffix: sum(score[kind][part] for score in stock) / len(stock)
        for kind in KINDS
        for part, suffix in enumerate(["_precision", "_recall", ""])
    }
    assert load_metric("rouge")(*zip(*ENGLISH, strict=True)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("output", "reference", "precision", "recall"),
    [
        ("猫が寝る。", "猫がよく寝る。", 1, 4 / 6),
        ("我喜欢猫", "我喜欢小狗", 3 / 4, 3 / 5),
        ("Кошка спит", "кошка крепко спит", 1, 2 / 3),
        ("बिल्ली सोती है।", "बिल्ली घर में सोता है।", 2 / 3, 2 / 5),
        ("cafe\u0301", "café noir", 1, 1 / 2),
    ],
)
def test_rouge_reads_other_scripts(output, reference, precision, recall):
    rouge = load_metric("rouge")
    scores = rouge([output], [reference])
    assert (scores["rouge1_precision"], scores["rouge1_recall"]) == pytest.approx((precision, recall))
    assert set(rouge([reference], [reference]).values()) == {1}


@pytest.mark.parametrize("sentences", [("Cats sleep. ", "Dogs bark. "), ("猫は寝る。", "犬が走った。")])
def test_lsum_finds_sentences_in_any_order(sentences):
    scores = load_metric("rouge")(["".join(sentences)], ["".join(sentences[::-1])])
    assert scores["rougeLsum"] == 1
    assert scores["rougeL"] < 0.6


def test_max_words_cuts_both_sides():
    pair = ["one two three four"], ["one two five six seven"]
    assert set(load_metric("rouge", max_words=2)(*pair).values()) == {1}
    assert load_metric("rouge", max_words=3)(*pair)["rouge1_recall"] == pytest.approx(2 / 3)


def test_words():
    assert words("MRIで3 cmのデータ, हिन्दी 한국어 กิน") == "MRI で 3 cm の デ ー タ हिन्दी 한국어 กิ น".split(" ")  # noqa: SIM905


@pytest.mark.parametrize(
    ("text", "kept"),
    [("I didn't.\nGo on now", "I didn't.\nGo"), ("too short ", "too short "), ("猫、犬が走る", "猫、犬が")],
)
def test_first_words(text, kept):
    assert first_words(text, 3) == kept


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. J. Doe paid 3.5 dollars in the U.S. last year.", ' "Why?"', " nobody knows"],
        ["it rained .", " we left ."],
        ["「寝た。」", "本当！？", "はい"],
        ["वह सोया।", " Он спал.", " Да"],
    ],
)
def test_sentences(sentences):
    assert sentence_lines("".join(sentences)).strip().split("\n") == sentences


def test_lines_are_not_split_further():
    assert sentence_lines("One. Two.\nThree.") == "One. Two.\nThree."


@pytest.mark.parametrize(
    ("name", "outputs", "references", "expected"),
    [
        ("chrf", ["abc"], ["abd"], (2 / 3 + 1 / 2 + 0) / 3),
        ("chrf", ["猫が寝る"], ["猫が寝る"], 1),
        ("chrf", [""], ["a"], 0),
        ("cer", ["kitten", "猫だ", ""], ["sitting", "猫だ", "a"], 4 / 10),
        ("cer", [""], [""], 0),
        ("exact_match", [" a b\n", "A", "007"], ["a b", "a", "7"], 1 / 3),
        ("accuracy", ["yes", "no", "no", "no"], ["yes", "yes", "no", "no"], 3 / 4),
        ("f1_macro", ["a", "a", "b", "c"], ["a", "b", "b", "b"], (2 / 3 + 1 / 2 + 0) / 3),
    ],
)
def test_known_values(name, outputs, references, expected):
    assert load_metric(name)(outputs, references) == pytest.approx({name: expected})


def test_a_metric_s_name_says_which_way_is_better():
    signs = {"eval/rmse": -1, "abs_error": -1, "eval/news/loss": -1, "call_accuracy": 1, "ndcg_at_10": 1}
    assert {name: sign_of(name) * has_known_sign(name) for name in signs} == signs
    assert not has_known_sign("reward_rejected")


def test_a_confusion_matrix_is_scored_over_the_classes_in_use():
    # One class is never predicted, one is never expected, and the last is neither.
    confusion = np.array([[3, 1, 2, 0, 0], [1, 2, 0, 0, 0], [0, 0, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0]])
    expected = {"accuracy": 5 / 10, "f1_macro": (6 / 11 + 4 / 6 + 0 + 0) / 4}
    assert class_scores(confusion.diagonal(), confusion.sum(0) + confusion.sum(1)) == pytest.approx(expected)
    assert class_scores(np.zeros(5), np.zeros(5)) == {}


def test_edit_distance_is_levenshteins():
    rng = random.Random(0)
    for _ in range(200):
        first, second = ("".join(rng.choices("ab猫🙂", k=rng.randrange(9))) for _ in range(2))
        assert edit_distance(first, second) == plain_edit_distance(first, second)


@pytest.mark.parametrize("name", METRICS.names())
def test_a_scorer_keeps_nothing_between_calls(name, tmp_path):
    scorer = load_metric(name)
    right = scorer(["a b"], ["a b"])
    wrong = scorer(["c d"], ["a b"])
    assert scorer(["a b"], ["a b"]) == right
    assert all((right[key] < wrong[key]) == (key in LOWER_IS_BETTER) for key in right)
    assert scorer([], []) == {}
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("name", "expression", "expected"),
    [
        ("wer", "scale * len(predictions)", {"wer": 3}),
        ("own", "{'score': scale, 'own_x': 2, 'loss': 4, 'each': [1]}", {"own": 3, "own_x": 2, "own_loss": 4}),
    ],
)
def test_another_metrics_numbers_come_under_its_name(script, name, expression, expected):
    assert load_metric(script(name, expression), scale=3)(["a"], ["b"]) == expected


@pytest.mark.parametrize(
    ("name", "expression", "kind", "message"),
    [
        ("numeric", "1", "int32", "failed on a sample"),
        ("broken", "1 / 0", "string", "division by zero"),
        ("wordy", "{'verdict': 'good'}", "string", "no single number"),
    ],
)
def test_an_unusable_metric_is_refused_when_loaded(script, name, expression, kind, message):
    with pytest.raises(UserError, match=rf"(?s)eval\.metrics: .*{name}\.py.*{message}.*Choose one"):
        load_metric(script(name, expression, kind))


def test_a_missing_metric_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"eval\.metrics: .*absent\.py.* could not be loaded .*rouge"):
        load_metric(str(tmp_path / "absent.py"))


def test_the_interface_imports_nothing_heavy():
    code = "import sys, accel_train.metrics.scorers as m; m.load_metric('rouge')(['a'], ['b']); "
    code += "sys.exit(bool({'torch', 'evaluate'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
