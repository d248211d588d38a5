"""Works out which of the values in a column of labels are classes."""

import json
import math
import re
import reprlib
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from accel_train.data.reading.lists import read_list
from accel_train.data.records import Record
from accel_train.errors import UserError

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
"""These are Transformers' names for what a classifier does."""

MOST_CLASSES = 5000
_MOST_SPELLINGS = 20 * MOST_CLASSES
_FEW_RECORDS = 12
"""With fewer, each may well have a class of its own."""

_WHOLE = re.compile(r"([-+]?\d{1,18})(?:\.0*)?")
_FRACTION = re.compile(r"[-+]?(\d*[.,]\d+(e[-+]?\d+)?|\d+e[-+]?\d+)%?", re.IGNORECASE)
_BRACKETED = re.compile(r"\[.*\]|\{.*\}|\(.*,.*\)", re.DOTALL)
_SEPARATOR = re.compile(r"\s*[,;|]\s*|(?<=\d)\s+(?=\d)")
_WEAK_SEPARATOR = re.compile(r"\s*[,;|/+\s]\s*")
_SENTENCE = re.compile(r"\s*(\S+\s+){2,}\S*\w[.!?][\"']?|\s*(\S+\s+){12}.*|.{5,}[。！？]", re.DOTALL)
_FLAGS: dict[str | int, int] = {0: 0, 1: 1, "false": 0, "true": 1}
_MARKS = ("-99", "-100", "-999", "-9999")
_GAPS = {"na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?", "--", "unlabeled", "unlabelled"}


class Label(NamedTuple):
    """A label is one value of the column, with how often it stands there."""

    value: str | int
    saved_name: str | None
    """This is the name that the file gives this number."""
    place: str
    records: int
    trained: int
    """This many of its records are not held out."""

    @property
    def name(self) -> str:
        return self.saved_name or str(self.value)


def class_key(label: object) -> str | int:
    """Returns what the spellings of one class have in common: `Spam` and `spam`, or `1` and `+1.00`."""
    name = " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split())
    if number := _WHOLE.fullmatch(name):
        return int(number[1])
    return name.removesuffix(".") if name[-2:-1].isalpha() else name


def count_labels(records: Iterable[Record], trained: int) -> list[Label]:
    """Counts the labels of `records`, of which the first are `trained` on. It stops at more than could be classes."""
    places: dict[tuple[Any, str | None], str] = {}
    everywhere, in_training = Counter[object](), Counter[object]()
    for number, record in enumerate(records):
        value = json.dumps(label, ensure_ascii=False) if isinstance(label := record.values["label"], list) else label
        places.setdefault(key := (value, record.label_name), record.place)
        everywhere[key] += 1
        in_training[key] += number < trained
        if len(places) > _MOST_SPELLINGS:
            break
    return [Label(*key, place, everywhere[key], in_training[key]) for key, place in places.items()]


def with_unseen(labels: Sequence[Label], saved_names: Sequence[str]) -> list[Label]:
    """Adds the saved classes that no record has, so that each class keeps its number. One class alone stays alone."""
    seen = {each.saved_name for each in labels}
    unseen = [Label(number, name, "", 0, 0) for number, name in enumerate(saved_names) if name not in seen]
    return [*labels, *unseen] if len(saved_names) - len(unseen) > 1 else list(labels)


def as_number(label: object) -> float | None:
    """Returns the finite number that a label is, with a decimal point or a decimal comma."""
    text = str(label)
    if not (_WHOLE.fullmatch(text) or _FRACTION.fullmatch(text)) or text.endswith("%"):
        return None
    return number if math.isfinite(number := float(text.replace(",", "."))) else None


def label_parts(label: object) -> list[str]:
    """Returns the classes that a label lists."""
    items = label if isinstance(label, list) else read_list(str(label))
    if items is None:
        items = _SEPARATOR.split(str(label).strip("[]") if _BRACKETED.fullmatch(str(label)) else str(label))
    return [name for each in items if (name := str(each).strip())]


def as_flag(part: str) -> int | None:
    return _FLAGS.get(class_key(part))


def find_problem_type(labels: Sequence[Label]) -> ProblemType:
    """Goes by what only one type explains. `find_classes` refuses the rest, such as `2,5`, which may be either."""
    own, records = [each for each in labels if not each.saved_name], sum(each.records for each in labels)
    numbers = [each for each in own if as_number(each.name) is not None]
    has_fraction = any(isinstance(class_key(each.name), str) and "," not in each.name for each in numbers)
    if has_fraction and 2 * sum(each.records for each in numbers) > records:
        _refuse_marks_among_scores(numbers)
        return "regression"
    is_list = _list_test(labels)
    parted = sum(each.records for each in own if is_list(each.name) and as_number(each.name) is None)
    if parted > max(1, records // 100) or any(read_list(each.name) is not None for each in own):
        return "multi_label_classification"
    return "single_label_classification"


def listed_classes(labels: Sequence[Label], *, skip_gaps: bool) -> list[str]:
    """Returns the classes that the lists name, or refuses their items as `find_classes` does labels."""
    places, records = dict[str, str](), Counter[str]()
    for label in labels:
        for part in set(label_parts(label.name)):
            places.setdefault(part, label.place)
            records[part] += label.records
    values = {part: key if isinstance(key := class_key(part), int) else part for part in places}
    items = [Label(values[part], None, places[part], records[part], 0) for part in sorted(places)]
    return find_classes(items, skip_gaps=skip_gaps, of_lists=True)


def flag_count(labels: Sequence[Label]) -> int:
    """Returns the length of the lists if most records have a 0 or a 1 for every class, and otherwise 0."""
    lengths = Counter[int]()
    for label in labels:
        if len(parts := label_parts(label.name)) > 1 and None not in map(as_flag, parts):
            lengths[len(parts)] += label.records
    return next((length for length, count in lengths.items() if 2 * count > sum(each.records for each in labels)), 0)


def find_classes(labels: Sequence[Label], *, skip_gaps: bool, of_lists: bool = False) -> list[str]:
    """Returns the names of the classes in order, or refuses labels that may be something else."""
    names = saved_numbers(labels)
    labels = [each._replace(saved_name=each.saved_name or names.get(str(each.value))) for each in labels]
    _refuse_fractions_and_lists([each for each in labels if not of_lists or _FRACTION.fullmatch(each.name)])
    _refuse_texts(labels)
    classes = _merged(labels)
    gaps = list(_gaps(classes))
    kept = [each for each in classes if each not in gaps]
    if gaps and not skip_gaps:
        raise _doubted(gaps[0], "looks like the mark of a missing label", kept, classes)
    _refuse_ambiguous(kept)
    return [each.name for each in kept]


def refuse_unfit(names: Sequence[str], *, are_tags: bool) -> None:
    """Refuses fractions and marks of a missing label among a task's own labels. Tags may well be signs such as `?`."""
    labels = [Label(name, None, "", 0, 0) for name in names]
    gaps = [each.name for each in _gaps(labels) if not are_tags or each.name in ("nan", "-100")]
    fractions = [name for name in names if isinstance(class_key(name), str) and _FRACTION.fullmatch(name)]
    for unfit, why in ((fractions, "is a fraction"), (gaps, "looks like the mark of a missing label")):
        if unfit:
            raise UserError(
                f"data.train: the label {unfit[0]!r} {why}, and no class. Correct or remove its records. "
                "If it is a class, rename it, or have the task call set_classes in place of set_labels."
            )


def saved_numbers(labels: Iterable[Label]) -> dict[str, str]:
    """Returns the name of each number, for files that hold the same numbers without their names."""
    names = defaultdict[str, set[str]](set)
    for label in labels:
        if label.saved_name:
            names[str(label.value)].add(label.saved_name)
    return {number: min(each) for number, each in names.items() if len(each) == 1}


def in_order_of(learned: Sequence[str], names: Sequence[str]) -> list[str]:
    """Returns `names`, each in its place among a head's `learned` classes, if the head has as many."""
    if len(learned) != len(names):
        return list(names)
    free, placed = set(range(len(names))), dict[str, int]()
    for key in (str, class_key):  # the very spelling first, where two classes differ only in that
        rows = {key(learned[row]): row for row in free}
        placed |= {name: rows.pop(key(name)) for name in names if name not in placed and key(name) in rows}
        free -= set(placed.values())
    placed |= zip([name for name in names if name not in placed], sorted(free), strict=True)
    return sorted(names, key=placed.__getitem__)


def _merged(labels: Sequence[Label]) -> list[Label]:
    """Returns one label for each class, in its commonest spelling. Numbers come first, and sort as numbers."""
    spellings = defaultdict[str | int, list[Label]](list)
    for label in labels:
        spellings[class_key(label.name)].append(label)
    commonest = (max(each, key=lambda label: (label.records, label.name)) for each in spellings.values())
    return sorted(commonest, key=lambda each: (isinstance(each.value, str), each.value, each.name))


def _list_test(labels: Sequence[Label]) -> Callable[[str], bool]:
    """Returns what tells a list from a name that holds a separator: a list's parts occur elsewhere too."""
    parts = {each.name: _SEPARATOR.split(each.name.casefold()) for each in labels}
    uses, alone = Counter(part for each in parts.values() for part in set(each)), {name.casefold() for name in parts}
    return lambda name: (
        len(own := parts[name]) > 1 and (all(uses[each] > 1 for each in own) or not alone.isdisjoint(own))
    )


def _refuse_fractions_and_lists(labels: Sequence[Label]) -> None:
    is_list, alone = _list_test(labels), {each.name.casefold() for each in labels}
    for label in (each for each in labels if not each.saved_name and isinstance(class_key(each.value), str)):
        words = set(_WEAK_SEPARATOR.split(label.name.casefold()))  # these also stand within names, as in Sci/Tech
        if _FRACTION.fullmatch(label.name):
            problem, remedy = "is a fraction", "For scores, give plain numbers and task.problem_type=regression"
            if "," in label.name:
                remedy += "; for lists of numbers, add task.problem_type=multi_label_classification"
        elif is_list(label.name) or _BRACKETED.fullmatch(label.name) or (len(words) > 1 and words <= alone):
            problem, remedy = (
                "is a list",
                "For several labels, use commas and task.problem_type=multi_label_classification",
            )
        else:
            continue
        raise UserError(
            f"{label.place}: the label {reprlib.repr(label.name)} {problem}, and no class. {remedy}. If such values "
            "are the names of classes, list all the classes in task.labels."
        )


def _refuse_marks_among_scores(labels: Sequence[Label]) -> None:
    marks = [each for each in labels if each.name in _MARKS]
    if marks and all((as_number(each.name) or 0) > -10 for each in labels if each.name not in _MARKS):
        raise UserError(
            f"{marks[0].place}: the score {marks[0].name} looks like the mark of a missing one. Remove such records "
            "or, if it is a score, add task.problem_type=regression."
        )


def _refuse_texts(labels: Sequence[Label]) -> None:
    records, lone = sum(each.records for each in labels), [each for each in labels if each.records == 1]
    are_phrases = all(len(each.name.split()) > 2 for each in lone)
    sentences = [each for each in labels if not each.saved_name and _SENTENCE.fullmatch(each.name)]
    if 2 * len(lone) > records >= (3 if are_phrases else _FEW_RECORDS) or len(labels) > _MOST_SPELLINGS:
        first, sign = (lone or labels)[0], f"{len(lone):,} of {records:,} records have a label of their own"
    elif 2 * len(sentences) > len(labels) > 2:
        first, sign = sentences[0], f"{len(sentences):,} of {len(labels):,} labels are sentences"
    else:
        return
    raise UserError(
        f"{first.place}: {sign}, such as {reprlib.repr(first.name)}, so this column holds texts or ids. Name the "
        "columns with data.text_field and data.label_field, by their numbers if there is no header. If these are the "
        "classes, list them in task.labels; if they are scores, add task.problem_type=regression."
    )


def _gaps(classes: Sequence[Label]) -> Iterator[Label]:
    """Yields the labels that all but surely mark a record as having none."""
    keys = {class_key(each.name) for each in classes}
    below = {key for key in keys if isinstance(key, int) and key < 0}
    far = {key for key in below if key <= -9 and keys.isdisjoint({key + 1, -key})}  # such as -100, off any scale
    is_capitalised = sum(each.name.istitle() for each in classes) > 1
    for label in classes:
        key = class_key(label.name)
        if label.saved_name:
            continue
        if isinstance(key, int):  # -1 beside 1 alone, or beside 0 and 1, may be a side of a scale
            is_gap = key in far or (below - far == {key} and not (-key in keys and keys - far <= {key, 0, -key}))
        else:
            is_gap = key in _GAPS or (key == "-" and "+" not in keys) or (label.name == "None" and not is_capitalised)
        if is_gap:
            yield label


def _refuse_ambiguous(classes: Sequence[Label]) -> None:
    numbers = {key: each for each in classes if isinstance(key := class_key(each.name), int) and not each.saved_name}
    names = [each for each in classes if each not in numbers.values()]
    if numbers.keys() == {-1, 0, 1} and not names:
        raise _doubted(numbers[-1], "may be a class, or the mark of a missing label", [numbers[0], numbers[1]], classes)
    if names and (len(numbers) >= max(2, len(names)) or {0, 1} <= numbers.keys()):
        raise _doubted(names[0], "is a name among numbers", numbers.values(), classes)


def _doubted(label: Label, why: str, without: Collection[Label], classes: Collection[Label]) -> UserError:
    def setting(labels: Collection[Label]) -> str:
        names = [f'"{each.name}"' if "," in each.name else each.name for each in labels]
        return (
            shlex.quote(f"task.labels={','.join(names)}") if len(names) <= 20 else "task.labels, listing the classes,"
        )

    skip = f", or add {setting(without)} data.on_bad_record=skip to leave such records out" if len(without) > 1 else ""
    return UserError(
        f"{label.place}: the label {reprlib.repr(label.name)} {why}. Correct it{skip}. "
        f"If it is a class, add {setting(classes).rstrip(',')}."
    )
