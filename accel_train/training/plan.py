"""Says what a run will do, and warns of what its author may not have meant."""

from itertools import islice

import numpy as np
from rich.console import Console

from accel_train.config.resolving import Request
from accel_train.console import printable, say, terminal, warn
from accel_train.data.corpus import SPLITS, Corpus
from accel_train.data.hashing import sample
from accel_train.training.blueprint import Blueprint
from accel_train.training.curriculum import Curriculum, Material, Phase

_MANY_PASSES = 100
_MANY_CUT, _MANY_UNKNOWN, _MANY_CHANGED = 0.05, 0.01, 0.01


def describe_plan(
    request: Request, blueprint: Blueprint, corpus: Corpus, curriculum: Curriculum, console: Console = terminal
) -> None:
    def describe(label: str, text: str) -> None:
        console.print(printable(f"  {label:<11} {text}"))

    settings, order = blueprint.settings, curriculum.order
    start = settings.model.name if settings.model.pretrained else "random weights"
    size = f"{blueprint.costs.parameters / 1e6:,.1f}M parameters, {len(blueprint.tokenizer):,} tokens"
    describe("model", f"{type(blueprint.skeleton).__name__} from {start}, {size}")
    describe("records", ", ".join(f"{corpus.count(each):,} {each}" for each in SPLITS if corpus.count(each)))
    for phase, stretch in zip(curriculum.phases, order.stretches, strict=True):
        batches = f"{stretch.steps:,} steps of {stretch.batch_size:,}"
        examples = f"{stretch.size:,} examples of up to {phase.settings.data.max_length:,} tokens"
        describe(f"stage {phase.name}" if settings.stages else "examples", f"{examples}; {batches}")
    describe("in all", f"{order.total_steps:,} steps, {order.epochs:,.3g} passes over the data")

    corpus.report_skips(SPLITS)
    for material in {(each.split, tuple(each.examples.overflows)): each for each in curriculum.materials()}.values():
        report_overflows(material, corpus)
    _warn_of_tokenizer(curriculum.phases[0], corpus)
    _warn_of_settings(request, corpus, curriculum)


def report_overflows(material: Material, corpus: Corpus) -> None:
    total = corpus.count(material.split)
    fate = "skipped" if material.task.data.on_too_long == "skip" else "truncated"
    for overflow in material.examples.overflows:
        text = f"{overflow.records:,} of {total:,} {material.split} records are {fate}"
        text += f" at {overflow.setting}={overflow.limit}"
        if overflow.records > _MANY_CUT * total:
            warn(f"{text}. {overflow.setting}={overflow.fits_most} would fit 99% of them.")
        else:
            say(f"{text}.")


def unknown_rate(material: Material) -> float:
    """The share of the text's tokens that are the unknown token, in a sample of them."""
    tokenizer, task = material.task.tokenizer, material.task
    if tokenizer.unk_token_id in (None, tokenizer.eos_token_id):
        return 0.0
    texts = [column.name for column in task.schema if column.kind == "text" and column.name in material.cache.columns]
    streams = [material.cache[name].stream for name in texts]
    ids = np.concatenate([stream[sample(len(stream), 5000, 0)] for stream in streams])
    return float(np.mean(ids == tokenizer.unk_token_id)) if len(ids) else 0.0


def _warn_of_tokenizer(phase: Phase, corpus: Corpus) -> None:
    task, remedy = phase.train.task, "Choose a model whose tokenizer suits this text, or train one with random weights."
    if (rate := unknown_rate(phase.train)) > _MANY_UNKNOWN:
        unknown = task.tokenizer.unk_token
        warn(f"{rate:.1%} of the training tokens are {unknown}. {remedy} Ignore this if the text says {unknown}.")
    if not any(column.name == task.reference and column.kind == "text" for column in task.schema):
        return
    records = list(islice(corpus.records("train"), 500))
    targets = [text for record in records if isinstance(text := record.values[str(task.reference)], str)]
    pairs = [(text, task.encoder.text(task.encoder.ids(text))) for text in targets]
    changed = [(text, back) for text, back in pairs if _words(text) != _words(back)]
    if len(changed) > _MANY_CHANGED * len(pairs):
        text, back = min(changed, key=lambda pair: len(pair[0]))
        if all(_letters(one) == _letters(other) for one, other in changed):
            remedy = "Only letter case and spacing differ."
        warn(
            f"The tokenizer cannot give back {len(changed)} of the first {len(pairs)} targets, so the model cannot "
            f"write them: {text[:200]!r} comes back as {back[:200]!r}. {remedy}"
        )


def _words(text: str) -> list[str]:
    return [word for word in text.strip().split(" ") if word]


def _letters(text: str) -> str:
    return text.lower().replace(" ", "")


def _warn_of_settings(request: Request, corpus: Corpus, curriculum: Curriculum) -> None:
    settings, phases = request.settings, curriculum.phases
    if curriculum.order.epochs > _MANY_PASSES and not settings.demo:
        warn(
            f"The run makes {curriculum.order.epochs:,.0f} passes over the data, and will probably memorise it. "
            "Give train.epochs, a lower train.steps, or more data."
        )
    if settings.data.validation_fraction and not corpus.count("validation"):
        warn(
            f"data.validation_fraction={settings.data.validation_fraction} holds out none of these records, so "
            "nothing is validated. Raise it, or give data.validation."
        )
    rest = 1 - sum(phase.share or 0 for phase in phases[:-1])
    if (share := phases[-1].share) and abs(share - rest) > 1e-9:
        say(f"The last stage, {phases[-1].name}, takes the rest: a share of {rest:.3g}, not {share}.")
    if settings.model.pretrained and request.for_pretrained:
        say(f"This recipe's settings suit random weights. For a pretrained model, see recipe={request.for_pretrained}.")
