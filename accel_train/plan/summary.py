"""Says what a run will do, and warns of what its author may not have meant."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.filesize import decimal

from accel_train.config.resolving import RunRequest
from accel_train.config.scaling import Scale
from accel_train.config.settings import Settings
from accel_train.console import abbreviated, counted, printable, say, terminal, warn
from accel_train.data.corpus import SPLITS, Corpus
from accel_train.data.file_choice import total_bytes
from accel_train.data.hashing import sample
from accel_train.data.tokens.long_texts import passages
from accel_train.models.kinds import ModelKind
from accel_train.models.spec import ModelSpec
from accel_train.models.structure import position_limit
from accel_train.optim.optimizers import MuonChoice
from accel_train.optim.schedules import Schedule
from accel_train.plan.dataset import Dataset
from accel_train.plan.plan import Plan, PreparedStage
from accel_train.tasks.base import Task

_MANY_PASSES = 100
_USEFUL_PASSES = 4
"""In pretraining, this many are nearly as good as new text (Muennighoff et al. 2023)."""
_MANY_CUT, _MANY_UNKNOWN, _MANY_CHANGED = 0.05, 0.01, 0.01
_RECORDS, _TEXTS_A_RECORD, _CHARACTERS = 500, 6, 2000


def describe_plan(plan: Plan, request: RunRequest, console: Console = terminal) -> None:
    """Prints the plan, and then the warnings."""

    def describe(label: str, text: str) -> None:
        console.print(printable(f"  {label:<11} {text}"))

    settings, spec, corpus, sampler = plan.settings, plan.spec, plan.corpus, plan.sampler
    start = settings.model.name if settings.model.pretrained else "random weights"
    size = f"{abbreviated(spec.costs.parameters)} parameters, {len(spec.tokenizer):,} tokens"
    describe("model", f"{type(spec.skeleton).__name__} from {start}, {size}")
    if request.scale:
        describe("shape", _shape(spec))
    if (trained := spec.costs.trained) < spec.costs.parameters:
        how = f"by LoRA of rank {settings.model.lora.rank}" if spec.base else "the rest frozen"
        packed = f"; {abbreviated(count)} frozen ones in four bits" if (count := spec.quantized_weights) else ""
        describe("trained", f"{trained:,} parameters, {how}{packed}")
    if plan.teacher:
        teacher, distill = plan.teacher.model, settings.distill
        origin = f"{type(teacher.skeleton).__name__} from {distill.teacher}, {abbreviated(teacher.costs.parameters)}"
        describe(
            "teacher", f"{origin} parameters; {distill.weight:.0%} of the loss, at temperature {distill.temperature:g}"
        )
    if plan.router_loss:
        describe("router loss", f"{plan.router_loss.coefficient:g} times the load-balancing loss of each whole step")
    for heading, text in _data_lines(plan):
        describe(heading, text)
    for heading, text in plan.stages[0].train.task.describe(corpus).items():
        describe(heading, text)
    for stage, span in zip(plan.stages, sampler.spans, strict=True):
        batches = f"{counted(span.steps, 'step')} of {span.batch_size:,}"
        examples = f"{counted(len(stage.train.examples), 'example')} of up to {stage.settings.data.max_length:,} tokens"
        describe(f"stage {stage.name}" if settings.stages else "examples", f"{examples}; {batches}")
    mixed = len(sampler.passes) > 1
    for source, name in enumerate(corpus.names("train") if mixed else []):
        shares = ", then ".join(f"{_share(stage, source):.1%}" for stage in plan.stages)
        files = corpus.token_files("train", source)
        records = counted(files.tokens, "token") if files else counted(corpus.count("train", source), "record")
        describe(
            "source",
            f"{name}: {records}; {shares} of the examples; {counted(sampler.passes[source], 'pass', 'passes')}",
        )
    passes = f"{counted(sampler.epochs, 'pass', 'passes')} over the data"
    epochs = f"{counted(sampler.epochs, 'epoch')} of the mixture"
    budget = f", {sampler.tokens:,} tokens for a budget of {settings.train.tokens:,}" if settings.train.tokens else ""
    describe("in all", f"{counted(sampler.total_steps, 'step')}, {epochs if mixed else passes}{budget}")
    if request.scale:
        describe("rates", _rates(plan))
    _warn_of_data(plan)
    if request.scale and not settings.demo:
        _warn_of_depth(plan, request.scale)
    _warn_of_settings(plan, request)


def report_skips(dataset: Dataset) -> None:
    for part in dataset.parts:
        if count := len(part.cache.skipped):
            listed = "".join(f"\n  {message}" for message in part.cache.first_skips)
            warn(f"Bad {dataset.split} records skipped as they were tokenised: {count:,}, starting with{listed}")


def report_overflows(dataset: Dataset, corpus: Corpus, spec: ModelSpec) -> None:
    limit = position_limit(spec.skeleton)
    fate = "skipped" if dataset.task.data.on_too_long == "skip" else "truncated"
    for part in dataset.parts:
        total = corpus.count(dataset.split, part.source)
        records = f"{dataset.split} records" + ("" if part.source is None else f" of {part.name}")
        for overflow in part.examples.overflows:
            text = f"{overflow.records:,} of {total:,} {records} are {fate} at {overflow.setting}={overflow.limit}"
            if overflow.records > _MANY_CUT * total:
                needed = dataset.task.positions().get(overflow.setting, 0) + overflow.fits_most - overflow.limit
                but = f", but the model has only {limit} positions" if limit and needed > limit else ""
                warn(f"{text}. {overflow.setting}={overflow.fits_most} would fit 99% of them{but}.")
            else:
                say(f"{text}.")


def _data_lines(plan: Plan) -> Iterator[tuple[str, str]]:
    corpus, how = plan.corpus, "a seeded choice" if plan.settings.data.shuffle else "the first"
    for chosen, whole in corpus.unchosen():
        sizes = [decimal(total_bytes(each.files)) for each in (chosen, whole)]
        part = f"{len(chosen.files):,} of {len(whole.files):,} files, {sizes[0]} of {sizes[1]}"
        yield "files", f"{whole.name}: {part}; {how}, enough for train.tokens. data.all_files=true takes all."
    records, tokens = Counter[str](), Counter[str]()
    for split in SPLITS:
        records[split] -= plan.skipped(split)
        for source in range(len(corpus.names(split))):
            if (files := corpus.token_files(split, source)) is None:
                records[split] += corpus.count(split, source)
            else:
                tokens[split] += files.tokens
    for heading, counts in [("records", +records), ("token ids", +tokens)]:
        if counts:
            yield heading, ", ".join(f"{count:,} {split}" for split, count in counts.items())
    if dropped := corpus.dropped:
        copies, scored = counted(sum(dropped.copies), "copy", "copies"), counted(sum(dropped.scored), "record")
        yield "dropped", f"from training, {copies} and {scored} also in validation or test"


def _share(stage: PreparedStage, source: int) -> float:
    weights = stage.shape.weights or stage.shape.sources
    return weights[source] / sum(weights)


def _shape(spec: ModelSpec) -> str:
    config = spec.config
    heads = counted(config.num_attention_heads, "head")
    layers = f"{counted(config.num_hidden_layers, 'layer')} of width {config.hidden_size:,}"
    return f"{layers}, with {heads} and a feed-forward width of {config.intermediate_size:,}"


def _rates(plan: Plan) -> str:
    choice, schedule = plan.settings.optimizer, plan.settings.schedule
    assert isinstance(schedule, Schedule)
    rates = f"{choice.name} at {choice.lr:.2g}"
    if isinstance(choice, MuonChoice):
        tied, own = plan.spec.config.tie_word_embeddings, f"at {choice.lr * choice.embedding_lr_scale:.2g}"
        rates += f", embeddings {'' if tied else own + ' '}and head at {choice.lr * choice.head_lr_scale:.2g}"
    cooling = schedule.cooldown_steps(plan.sampler.total_steps)
    return f"{rates}; {schedule.name}" + (f", cooling for the last {counted(cooling, 'step')}" if cooling else "")


def _warn_of_depth(plan: Plan, scale: Scale) -> None:
    examples = plan.stages[0].train.examples
    tokens = int(len(examples) * examples.lengths(sample(len(examples), 1000, 0)).mean())
    if (depth := scale.deepest_within(_USEFUL_PASSES * tokens)) == scale.depth or plan.corpus.unchosen():
        return
    remedy = f"model.depth={depth} suits it."
    if depth is None:
        remedy = "Even model.depth=1 needs more. Give more text, or tune a pretrained model."
    warn(
        f"The corpus is too small for model.depth={scale.depth}, which needs {abbreviated(scale.tokens)} tokens: it "
        f"has {abbreviated(tokens)}, and more than {_USEFUL_PASSES} passes teach little. {remedy}"
    )


def _warn_of_data(plan: Plan) -> None:
    settings, spec, corpus = plan.settings, plan.spec, plan.corpus
    corpus.report_skips(SPLITS)
    datasets = plan.datasets()
    for dataset in {(each.split, each.cache.folder): each for each in datasets}.values():
        report_skips(dataset)
    if settings.data.train:  # how the built-in sample fits a demo is nothing for its user to mend
        distinct = {(each.split, each.parts[0].source, *each.examples.overflows): each for each in datasets}
        for dataset in distinct.values():
            report_overflows(dataset, corpus, spec)
        _warn_of_tokenizer(plan.stages[0], corpus)


def _warn_of_tokenizer(stage: PreparedStage, corpus: Corpus) -> None:
    task, remedy = stage.train.task, "Choose a model whose tokenizer suits this text, or train one with random weights."
    if (rate := unknown_rate(stage.train, corpus)) > _MANY_UNKNOWN:
        unknown = task.tokenizer.unk_token
        warn(f"{rate:.1%} of the training tokens are {unknown}. {remedy} Ignore this if the text says {unknown}.")
    has_targets = any(column.name == task.reference and column.kind == "text" for column in task.schema)
    if not has_targets or task.kind in (ModelKind.EMBEDDER, ModelKind.TAGGER):
        return
    changes = tokenizer_changes(task, corpus, [str(task.reference)])
    if changes.changed > _MANY_CHANGED * changes.texts:
        warn(
            f"The tokenizer cannot give back {changes.changed} of the first {changes.texts} targets, so the model "
            f"cannot write them: {changes.example}. "
            + (remedy if changes.garbled else "Only letter case and spacing differ.")
        )


def _warn_of_settings(plan: Plan, request: RunRequest) -> None:
    settings, corpus, stages = plan.settings, plan.corpus, plan.stages
    mixed = len(plan.sampler.passes) > 1
    for name, passes in zip(corpus.names("train") if mixed else ["the data"], plan.sampler.passes, strict=True):
        if passes > _MANY_PASSES and not settings.demo:
            remedy = "Lower its share in data.weights, or give" if mixed else "Give train.epochs,"
            warn(
                f"The run makes {passes:,.0f} passes over {name}, and will probably memorise it. "
                f"{remedy} a lower train.{'tokens' if settings.train.tokens else 'steps'}, or more data."
            )
    chosen = {source.name for source, _ in corpus.unchosen()}
    for name, passes in zip(corpus.names("train"), plan.sampler.passes, strict=False):
        if name in chosen and passes > 1:
            warn(
                f"The files that were chosen of {name} hold fewer tokens than their size suggested, so the run makes "
                f"{passes:.2f} passes over them. To train on new text instead, add data.all_files=true."
            )
    if settings.data.validation_fraction and not corpus.count("validation"):
        warn(
            f"data.validation_fraction={settings.data.validation_fraction} holds out none of these records, so "
            "nothing is validated. Raise it, or give data.validation."
        )
    for split in SPLITS[1:]:
        if shared := corpus.also_trained_on(split):
            warn(f"{shared[0]} is in data.{split} and in data.train, so its scores will flatter the model.")
    _warn_of_idle_settings(settings, request.typed)
    if (warmup := settings.schedule.warmup) > (steps := plan.sampler.total_steps):
        warn(f"schedule.warmup={warmup:.0f} outlasts the run's {counted(steps, 'step')}, so the rate never peaks.")
    rest = 1 - sum(stage.share or 0 for stage in stages[:-1])
    if (share := stages[-1].share) and abs(share - rest) > 1e-9:
        say(f"The last stage, {stages[-1].name}, takes the rest: a share of {rest:.3g}, not {share}.")
    if settings.model.pretrained and request.for_pretrained:
        say(f"This recipe's settings suit random weights. For a pretrained model, see recipe={request.for_pretrained}.")


def _warn_of_idle_settings(settings: Settings, typed: frozenset[str]) -> None:
    data, asks_for_strata = settings.data, settings.data.stratify and "data.stratify" in typed
    if data.validation or not data.validation_fraction:
        reason = "data.validation is given" if data.validation else "data.validation_fraction=0"
        if data.group_field:
            warn(f"data.group_field={data.group_field} has no effect: {reason}, so no record is held out.")
        if asks_for_strata:
            warn(f"data.stratify has no effect: {reason}, so no record is held out.")
    elif asks_for_strata and data.group_field:
        warn("data.stratify has no effect with data.group_field, since a group is held out whole.")
    if "data.all_files" in typed and not settings.train.tokens:
        warn("data.all_files has no effect: without train.tokens, every file is read.")
    if "tokenizer.max_records" in typed and not settings.tokenizer.vocab_size:
        warn("tokenizer.max_records has no effect: without tokenizer.vocab_size, no tokenizer is trained.")
    if "model.revision" in typed and not settings.model.name:
        warn("model.revision has no effect without model.name.")


class Changes(NamedTuple):
    """It counts, of the first texts of each source, those that do not come back from their tokens as they were."""

    texts: int
    changed: int
    garbled: int
    """These changed in more than letter case and spacing."""
    example: str


def text_columns(task: Task) -> list[str]:
    labels = task.reference if task.kind.has_labels else None
    return [column.name for column in task.schema if column.kind != "label" and column.name != labels]


def unknown_rate(dataset: Dataset, corpus: Corpus) -> float:
    """Returns the share of the unknown token in a sample of the training tokens."""
    task, unknown = dataset.task, dataset.task.tokenizer.unk_token_id
    if unknown in (None, task.tokenizer.eos_token_id):
        return 0.0

    def in_first_texts() -> float:
        ids = [token for text in _first_texts(corpus, text_columns(task)) for token in task.encoder.ids(text)]
        return ids.count(unknown) / max(1, len(ids))

    names = text_columns(task)
    streams = [part.cache[name].stream for part in dataset.parts for name in names if name in part.cache.columns]
    if not streams:  # the task's own columns need not hold ids
        return corpus.remembered(["unknown", task.encoder.key, names], in_first_texts)
    counts = (len(each) * np.mean(each[sample(len(each), 5000, 0)] == unknown) for each in streams if len(each))
    return float(sum(counts)) / max(1, sum(map(len, streams)))


def tokenizer_changes(task: Task, corpus: Corpus, columns: list[str]) -> Changes:
    def find() -> Changes:
        texts = list(_first_texts(corpus, columns))
        pairs = [(text, task.encoder.text(task.encoder.ids(text))) for text in texts]
        changed = [(text, back) for text, back in pairs if _words(text) != _words(back)]
        garbled = [(text, back) for text, back in changed if _letters(text) != _letters(back)]
        text, back = min(garbled or changed, key=lambda pair: len(pair[0]), default=("", ""))
        return Changes(len(texts), len(changed), len(garbled), f"{text[:200]!r} comes back as {back[:200]!r}")

    return Changes(*corpus.remembered(["changes", task.encoder.key, columns], find))


def _first_texts(corpus: Corpus, columns: list[str]) -> Iterator[str]:
    sources = range(len(corpus.names("train")))
    for source in sources:
        for record in islice(corpus.records("train", source), -(-_RECORDS // len(sources))):
            texts = passages([record.values.get(name) for name in columns])
            yield from (text[:_CHARACTERS] for text in islice(texts, _TEXTS_A_RECORD))


def _words(text: str) -> list[str]:
    return [word for word in text.strip().split(" ") if word]


def _letters(text: str) -> str:
    return text.lower().replace(" ", "")
