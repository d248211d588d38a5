import pytest

from accel_train.data.labels import count_labels, find_classes, in_order_of, refuse_unfit
from accel_train.data.records import Record
from accel_train.errors import UserError

pytestmark = pytest.mark.quick


def classes(labels, times=2, skip_gaps=False):
    records = [Record({"label": label}, f"a:{line}") for line, label in enumerate(list(labels) * times, 1)]
    return find_classes(count_labels(records, len(records)), skip_gaps=skip_gaps)


@pytest.mark.parametrize(
    "labels",
    [
        [-1, 1],
        [-1, "+1"],
        [-2, -1, 0, 1, 2],
        [9, 10],
        [-3, -2, -1, 0, 1],
        ["+", "-"],
        ["good", "not good", "very good"],
        ["Mild", "None", "Severe"],
        ["none", "racism"],
        [500, "Panda", "Punto"],
        ["Arts, Culture", "Business", "Sci/Tech"],
    ],
)
def test_classes_that_only_look_odd_are_kept(labels):
    assert classes(labels[::-1]) == list(map(str, labels))


@pytest.mark.parametrize(
    ("labels", "problem"),
    [
        ([0, "0.25", 1], "a:2: the label '0.25' is a fraction"),
        ([0, "2,5"], "is a fraction"),
        ([0, "1e-3"], "is a fraction"),
        (["['a', 'b']", "['a']"], "is a list"),
        (["joy", "joy|fear", "fear"], "a:2: the label 'joy|fear' is a list"),
        (["1 2", 1, 2], "is a list"),
        (["joy", "anger", "joy, fear"], "a:3: the label 'joy, fear' is a list"),
        (["joy", "fear", "joy fear"], "a:3: the label 'joy fear' is a list"),
        (["50%", "12.5%"], "is a fraction"),
        (["good", "bad", "Unlabeled"], "missing label"),
        (["It was good.", "It was bad.", "Who can say?"], "3 of 3 labels are sentences"),
        ([0, 1, 2, -1], "a:4: the label '-1' looks like the mark of a missing label"),
        ([0, 1, -100], "missing label"),
        (["good", "bad", -1], "missing label"),
        (["good", "bad", "#N/A"], "missing label"),
        (["good", "bad", "None"], "missing label"),
        (["entailment", "neutral", "-"], "missing label"),
        ([-1, 0, 1], "may be a class"),
        ([1, 2, "unsure"], "a:3: the label 'unsure' is a name among numbers"),
        ([0, 1, "a", "b", "c"], "a name among numbers"),
    ],
)
def test_what_is_no_class_is_refused_at_its_line(labels, problem):
    with pytest.raises(UserError, match=r"task\.labels") as refusal:
        classes(labels)
    assert problem in str(refusal.value)


@pytest.mark.parametrize("labels", [range(12), [f"Remark number {each}." for each in range(3)]])
def test_texts_and_ids_are_no_classes(labels):
    with pytest.raises(UserError, match="holds texts or ids"):
        classes(labels, times=1)


def test_only_sure_gaps_are_skipped():
    assert classes([0, 1, 2, -1, "nan"], skip_gaps=True) == ["0", "1", "2"]
    assert classes([0, 1, 2, -1, -100], skip_gaps=True) == ["0", "1", "2"]
    with pytest.raises(UserError, match="may be a class"):
        classes([-1, 0, 1], skip_gaps=True)


def test_the_spellings_of_a_number_are_one_class():
    assert classes([0, 1, 1, "1.00", "+1"]) == ["0", "1"]


def test_the_spellings_of_a_name_are_one_class():
    assert classes(["café", "café", "cafe\u0301", "Café.", "\uff43afé", ".", "..."]) == [".", "...", "café"]


def test_a_head_s_order_holds_only_for_as_many_classes():
    assert in_order_of(["b", "A", "a"], ["A", "a", "B"]) == ["B", "A", "a"]
    assert in_order_of(["LABEL_0", "LABEL_1"], ["b", "a"]) == ["b", "a"]
    assert in_order_of(["c", "b", "a"], ["a", "b"]) == ["a", "b"]


def test_no_advice_leaves_a_single_class():
    with pytest.raises(UserError, match=r"Correct it\. If it is a class, add task\.labels=-1,0\.$"):
        classes([-1, 0])


def test_a_plugin_s_own_labels_are_checked_too():
    for names, problem in [(["0", "0.5"], "'0.5' is a fraction"), (["-1", "0", "1", "2"], "'-1' looks like the mark")]:
        with pytest.raises(UserError, match=problem):
            refuse_unfit(names, are_tags=False)
    refuse_unfit(["NN", "?", "-", "--"], are_tags=True)
    with pytest.raises(UserError, match="'-100' looks like the mark"):
        refuse_unfit(["-100", "0", "1"], are_tags=True)
