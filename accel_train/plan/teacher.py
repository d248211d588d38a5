"""Finds the teacher of a run that distils, and refuses one that does not read and predict what its student does."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from accel_train.config.settings import ModelSettings, Settings
from accel_train.console import abridged
from accel_train.data.labels import class_key
from accel_train.errors import UserError
from accel_train.models.configs import starting_config
from accel_train.models.pretrained import missing_weights
from accel_train.models.source import ModelSource
from accel_train.models.spec import ModelSpec
from accel_train.models.structure import position_limit
from accel_train.models.tokenizers import read_tokenizer
from accel_train.tasks.base import Task

_KEY = "distill.teacher"


@dataclass(frozen=True)
class TeacherSpec:
    model: ModelSpec
    classes: list[int] | None
    """These are a classifier's classes, as its teacher numbers them."""


def find_teacher(settings: Settings, student: ModelSpec, tasks: Iterable[Task]) -> TeacherSpec | None:
    """Downloads its weights, but loads none. `tasks` are those of the run's stages."""
    if not (name := settings.distill.teacher):
        return None
    own = ModelSettings(name=name, trust_remote_code=settings.model.trust_remote_code)
    source, label = ModelSource(_KEY, name, None, own.trust_remote_code), f"{_KEY}={name}"
    config = starting_config(own, student.kind, _KEY)
    if getattr(config, "pad_token_id", None) is None:  # a decoder that classifies finds its last token by the padding
        config.pad_token_id = getattr(student.config, "pad_token_id", None)
    teacher = ModelSpec(student.kind, config, read_tokenizer(source), own, source)
    _require_same_inputs(label, teacher, student)
    limit = position_limit(teacher.skeleton)
    for key, needed in (item for task in tasks for item in task.positions().items()):
        if limit and needed > limit:
            raise UserError(f"{label} has {limit} positions, and {key} needs {needed}. Lower it by {needed - limit}.")
    if missing := missing_weights(student.kind, config, source):
        raise UserError(f"{label} has no weights for {abridged(missing, 4)}. Train it for this task first.")
    return TeacherSpec(teacher, _matched_classes(label, teacher, student) if student.kind.has_labels else None)


def _require_same_inputs(label: str, teacher: ModelSpec, student: ModelSpec) -> None:
    ours, theirs = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    if odd := sorted((token for token in ours if theirs.get(token) != ours[token]), key=ours.__getitem__):
        remedy = (
            "Give a teacher of the model's own family or, for a model from scratch, add "
            f"tokenizer.name={teacher.settings.name} tokenizer.vocab_size=null."
        )
        if student.tokenizer.get_added_vocab().keys() >= set(odd):
            remedy = "Those are added tokens, so first tune the teacher with the same recipe and tokenizer."
        raise UserError(
            f"{label} has another vocabulary: it lacks {len(odd):,} of the model's tokens, or numbers them "
            f"otherwise, such as {abridged(list(map(repr, odd)), 3)}. {remedy}"
        )
    starts = [getattr(each.config, "decoder_start_token_id", None) for each in (teacher, student)]
    if student.config.is_encoder_decoder and starts[0] != starts[1]:
        raise UserError(f"{label} starts its decoder on the token {starts[0]}, not {starts[1]}. Give another teacher.")
    typed = ["token_type_ids" in each.tokenizer.model_input_names for each in (teacher, student)]
    if getattr(student.config, "takes_text_pairs", False) and typed == [True, False]:
        raise UserError(
            f"{label} tells the texts of a pair apart by token types, which the model's tokenizer does not give. "
            f"Add tokenizer.name={teacher.settings.name}."
        )


def _matched_classes(label: str, teacher: ModelSpec, student: ModelSpec) -> list[int]:
    """Matches them by name. Labels that are the numbers from 0 are the teacher's numbers, whatever it calls them."""
    if student.config.problem_type not in (None, "single_label_classification"):
        raise UserError(
            f"{label} teaches a choice of one class, and the labels are for {student.config.problem_type}. Remove it."
        )
    ours, theirs = ([name for _, name in sorted(each.config.id2label.items())] for each in (student, teacher))
    picks_one = teacher.config.problem_type in (None, "single_label_classification")
    keys = list(map(class_key, ours))
    for wanted, known in [(ours, theirs), (keys, list(map(class_key, theirs))), (keys, list(range(len(theirs))))]:
        if picks_one and Counter(wanted) == Counter(set(known)) == Counter(known):
            return list(map(known.index, wanted))
    raise UserError(
        f"{label} {'picks one of' if picks_one else 'scores each of'} {abridged(theirs, 10)}, and the model is to pick "
        f"one of {abridged(ours, 10)}. Give the data the teacher's labels, or first tune the teacher on this data."
    )
