"""Turns a sweep's combinations into trials, and refuses the sweep unless all can train and their scores compare."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from accel_train.comparing.goal import Goal
from accel_train.comparing.space import Combination
from accel_train.config.identity import short_hash
from accel_train.config.recipes import read_words
from accel_train.config.resolving import RunRequest, resolve
from accel_train.config.settings import Settings
from accel_train.console import say, track, warn
from accel_train.data.corpus import Corpus, find_corpus
from accel_train.errors import UserError
from accel_train.files import expanded, fingerprint
from accel_train.gc_tuning import reduced_gc
from accel_train.metrics.scorers import has_known_sign
from accel_train.plan.yardstick import Yardstick
from accel_train.registry import METRICS, TASKS
from accel_train.runs.folder import RunFolder
from accel_train.runs.naming import base_digests, folder_of, identity_of, name_of_run
from accel_train.runs.resume import has_unstratified_parent
from accel_train.training.command import shown_words

_VALIDATIONS = 8
"""A trial is validated at least about this often, or its curve would tell nothing before its end."""
_BY_TOKEN = ("loss", "perplexity", "accuracy")


@dataclass(frozen=True)
class Trial:
    """A trial is an ordinary run, which `accel-train train` with these words would make too."""

    words: list[str]
    tried: dict[str, str]
    """These are its values of the keys that are tried, with no secret in them."""
    folder: RunFolder
    settings: Settings
    total_steps: int
    warmup_steps: int

    @property
    def label(self) -> str:
        return shlex.join(f"{key}={value}" for key, value in self.tried.items())


def plan_trials(words: Sequence[str], combinations: Sequence[Combination], goal: Goal) -> list[Trial]:
    """Checks all the settings, then finds all the data, and only then imports torch to plan and tokenise each trial."""
    if not goal.metric.startswith("eval/"):
        why = "would leave no honest test" if goal.metric.startswith("test/") else "is not of held-out records"
        raise UserError(f"Choosing by {goal.metric} {why}. Give a validation metric, as in --best eval/loss.")
    asked = [[*words, *(f"{key}={value}" for key, value in each.items())] for each in combinations]
    requests = _resolved(asked)
    if any(map(has_unstratified_parent, requests)):  # or trials would be validated on records that it was trained on
        return plan_trials([*words, "data.stratify=false"], combinations, goal)
    for key in sorted(read_words(words)[0].keys() & combinations[0].keys()):
        warn(f"{key} is tried, so the value that the settings give it is not used.")
    for request in requests:
        _refuse_unfit(request.settings, goal)
    corpora = [find_corpus(request.settings) for request in requests]
    trials: dict[str, Trial] = {}
    yardsticks = []
    for own, request, corpus in track(zip(asked, requests, corpora, strict=True), "Checking the trials", len(asked)):
        shown = (word.partition("=") for word in shown_words(own[len(words) :], request.settings))
        tried = {key: value for key, _, value in shown}
        with _blamed_on(tried):
            trial, yardstick = _planned(own, tried, request, corpus)
        if (twin := trials.setdefault(str(trial.folder.path), trial)).settings != trial.settings:
            raise UserError(
                f"{twin.label} and {trial.label} would train the same model. Try only settings that change the "
                "training. To compare ways to decode or to score, give them to `accel-train eval RUN`."
            )
        yardsticks.append(yardstick)
    _check_comparable(corpora, yardsticks, goal)
    planned = list(trials.values())
    if "eval.every" not in requests[0].typed and any("eval.every" in read_words(each.words)[0] for each in planned):
        say(f"Each trial is validated about {_VALIDATIONS} times, to find poor ones early. To choose, give eval.every.")
    return planned


def _resolved(asked: Sequence[Sequence[str]]) -> list[RunRequest]:
    requests, problems = [], list[str]()
    for words in asked:
        try:
            requests.append(resolve(words))
        except UserError as error:
            problems += error.problems
    if problems:
        raise UserError(*dict.fromkeys(problems))
    return requests


def _refuse_unfit(settings: Settings, goal: Goal) -> None:
    for key in ("stop_after", "max_minutes"):
        if getattr(settings.train, key):
            raise UserError(f"train.{key} would stop every trial short. Remove it: Ctrl-C stops a sweep at any time.")
    if settings.resume == "restart":
        raise UserError("resume=restart would keep the sweep from resuming. To start anew, give another output_dir.")
    metrics = settings.eval.metrics
    is_foreign = TASKS.plugin_of(settings.task.name) or any(
        name not in METRICS.names() or METRICS.plugin_of(name) for name in metrics
    )
    if is_foreign and not (goal.told or has_known_sign(goal.metric)):
        raise UserError(f"Which way is {goal.metric} better? Give --best {goal.metric}:min or {goal.metric}:max.")


@contextmanager
def _blamed_on(tried: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        label = " ".join(f"{key}={value}" for key, value in tried.items())
        raise UserError(*(f"With {label}: {problem}" for problem in error.problems)) from None


def _planned(words: list[str], tried: dict[str, str], request: RunRequest, corpus: Corpus) -> tuple[Trial, Yardstick]:
    with reduced_gc():
        from accel_train.models.transformers_log import warnings_relayed
        from accel_train.optim.schedules import Schedule
        from accel_train.plan.plan import make_plan
        from accel_train.tracking.callbacks import check_callbacks

    settings = request.settings
    check_callbacks(settings)
    with warnings_relayed():
        plan = make_plan(settings, corpus)
    if (validation := plan.stages[-1].validation) is None:
        raise UserError("There are no validation records to choose by. Give data.validation or a validation_fraction.")
    total = plan.sampler.total_steps
    placed, folder = _placed(request, corpus)
    every = settings.eval.every
    usual = plan.sampler.epochs if every == "epoch" else every and total / every
    if usual < _VALIDATIONS and "eval.every" not in request.typed and not settings.train.early_stopping:
        placed.append(f"eval.every={max(1, total // _VALIDATIONS)}")
    assert isinstance(settings.schedule, Schedule)
    trial = Trial([*words, *placed], tried, folder, settings, total, settings.schedule.warmup_steps(total))
    return trial, Yardstick.of(validation, plan.stages[-1].settings)


def _placed(request: RunRequest, corpus: Corpus) -> tuple[list[str], RunFolder]:
    """Returns a trial's folder, and the words that put it there. `name` begins its name, and `output_dir` holds it."""
    settings = request.settings
    identity = identity_of(settings, corpus) | base_digests(settings)
    if not (settings.name or settings.output_dir):
        return [], RunFolder(folder_of(settings, name_of_run(request, identity)))
    name = f"{settings.name or request.recipe}-{short_hash(identity | {'resume': settings.resume})}"
    path = expanded(settings.output_dir or "runs") / name
    if RunFolder(path.parent).exists():
        raise UserError(f"output_dir={settings.output_dir} is a run. In a sweep it holds the trials: give another.")
    return [f"name={name}", f"output_dir={path}"], RunFolder(path)


def _check_comparable(corpora: Sequence[Corpus], yardsticks: Sequence[Yardstick], goal: Goal) -> None:
    held = (
        each.key("validation") if each.is_held_out("validation") else each.digests["validation"] for each in corpora
    )
    if len(set(map(fingerprint, held))) > 1:
        raise UserError(
            "The trials would be validated on different records, so their scores would not compare. "
            "Give them all the same data.validation=FILE."
        )
    if len({each.skipped for each in yardsticks}) > 1:
        raise UserError(
            "The trials would skip different validation records as too long, so their scores would not compare. "
            "Add data.on_too_long=truncate."
        )
    if goal.name in _BY_TOKEN and len({each.tokenizer for each in yardsticks}) > 1:
        raise UserError(
            f"{goal.metric} is by token, and the trials have different tokenizers, so it would not compare. "
            "Choose by eval/bits_per_byte for a decoder, or by a score of the outputs, such as eval/chrf."
        )
    keys = {key for each in yardsticks for key in each.differing(yardsticks[0])}
    if keys and (goal.name in ("loss", "perplexity") or (goal.name in _BY_TOKEN and yardsticks[0].tokenizer)):
        warn(
            f"The trials differ in {' and '.join(sorted(keys))}, which may change what {goal.metric} measures: "
            "the best score need not be the best model. If there is a score of the outputs, choose by that."
        )
