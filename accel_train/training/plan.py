"""Says what a run will do, and warns of what its author may not have meant."""

from rich.console import Console

from accel_train.config.resolving import Request
from accel_train.console import printable, say, terminal, warn
from accel_train.data.corpus import SPLITS, Corpus
from accel_train.training.blueprint import Blueprint
from accel_train.training.curriculum import Curriculum, Phase
from accel_train.training.fidelity import tokenizer_changes, unknown_rate
from accel_train.training.material import Material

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
    if (trained := blueprint.costs.trained) < blueprint.costs.parameters:
        how = f"by LoRA of rank {settings.model.lora.rank}" if blueprint.base else "the rest frozen"
        describe("trained", f"{trained:,} parameters, {how}")
    counts = {split: corpus.count(split) - curriculum.skipped(split) for split in SPLITS}
    describe("records", ", ".join(f"{count:,} {split}" for split, count in counts.items() if count))
    for phase, stretch in zip(curriculum.phases, order.stretches, strict=True):
        batches = f"{stretch.steps:,} steps of {stretch.batch_size:,}"
        examples = f"{len(phase.train.examples):,} examples of up to {phase.settings.data.max_length:,} tokens"
        describe(f"stage {phase.name}" if settings.stages else "examples", f"{examples}; {batches}")
    mixed = len(order.passes) > 1
    for source, name in enumerate(corpus.names("train") if mixed else []):
        shares = ", then ".join(f"{_share(phase, source):.1%}" for phase in curriculum.phases)
        records = f"{corpus.count('train', source):,} records"
        describe("source", f"{name}: {records}; {shares} of the examples; {_rounded(order.passes[source])} passes")
    unit = "epochs of the mixture" if mixed else "passes over the data"
    describe("in all", f"{order.total_steps:,} steps, {_rounded(order.epochs)} {unit}")

    corpus.report_skips(SPLITS)
    materials = curriculum.materials()
    for material in {(m.split, m.cache.folder): m for m in materials}.values():
        report_skips(material)
    for material in {(m.split, m.parts[0].source, tuple(m.examples.overflows)): m for m in materials}.values():
        report_overflows(material, corpus)
    _warn_of_tokenizer(curriculum.phases[0], corpus)
    _warn_of_settings(request, corpus, curriculum)


def report_skips(material: Material) -> None:
    for part in material.parts:
        if count := len(part.cache.skipped):
            listed = "".join(f"\n  {message}" for message in part.cache.first_skips)
            warn(f"Bad {material.split} records skipped as they were tokenised: {count:,}, starting with{listed}")


def report_overflows(material: Material, corpus: Corpus) -> None:
    fate = "skipped" if material.task.data.on_too_long == "skip" else "truncated"
    for part in material.parts:
        total = corpus.count(material.split, part.source)
        records = f"{material.split} records" + ("" if part.source is None else f" of {part.name}")
        for overflow in part.examples.overflows:
            text = f"{overflow.records:,} of {total:,} {records} are {fate} at {overflow.setting}={overflow.limit}"
            if overflow.records > _MANY_CUT * total:
                warn(f"{text}. {overflow.setting}={overflow.fits_most} would fit 99% of them.")
            else:
                say(f"{text}.")


def _share(phase: Phase, source: int) -> float:
    weights = phase.shape.weights or phase.shape.sources
    return weights[source] / sum(weights)


def _rounded(count: float) -> str:
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"


def _warn_of_tokenizer(phase: Phase, corpus: Corpus) -> None:
    task, remedy = phase.train.task, "Choose a model whose tokenizer suits this text, or train one with random weights."
    if (rate := unknown_rate(phase.train, corpus)) > _MANY_UNKNOWN:
        unknown = task.tokenizer.unk_token
        warn(f"{rate:.1%} of the training tokens are {unknown}. {remedy} Ignore this if the text says {unknown}.")
    if not any(column.name == task.reference and column.kind == "text" for column in task.schema):
        return
    changes = tokenizer_changes(task, corpus, [str(task.reference)])
    if changes.changed > _MANY_CHANGED * changes.texts:
        warn(
            f"The tokenizer cannot give back {changes.changed} of the first {changes.texts} targets, so the model "
            f"cannot write them: {changes.example}. "
            + (remedy if changes.garbled else "Only letter case and spacing differ.")
        )


def _warn_of_settings(request: Request, corpus: Corpus, curriculum: Curriculum) -> None:
    settings, phases = request.settings, curriculum.phases
    mixed = len(curriculum.order.passes) > 1
    for name, passes in zip(corpus.names("train") if mixed else ["the data"], curriculum.order.passes, strict=True):
        if passes > _MANY_PASSES and not settings.demo:
            remedy = "Lower its share in data.weights, or give" if mixed else "Give train.epochs,"
            warn(
                f"The run makes {passes:,.0f} passes over {name}, and will probably memorise it. "
                f"{remedy} a lower train.steps, or more data."
            )
    if settings.data.validation_fraction and not corpus.count("validation"):
        warn(
            f"data.validation_fraction={settings.data.validation_fraction} holds out none of these records, so "
            "nothing is validated. Raise it, or give data.validation."
        )
    if (group := settings.data.group_field) and (settings.data.validation or not settings.data.validation_fraction):
        reason = "data.validation is given" if settings.data.validation else "data.validation_fraction=0"
        warn(f"data.group_field={group} has no effect: {reason}, so no record is held out.")
    rest = 1 - sum(phase.share or 0 for phase in phases[:-1])
    if (share := phases[-1].share) and abs(share - rest) > 1e-9:
        say(f"The last stage, {phases[-1].name}, takes the rest: a share of {rest:.3g}, not {share}.")
    if settings.model.pretrained and request.for_pretrained:
        say(f"This recipe's settings suit random weights. For a pretrained model, see recipe={request.for_pretrained}.")
