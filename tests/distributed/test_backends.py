"""Real processes, under `accelerate launch`: every backend gives the run of one process.

Each table below holds the cases of one claim, so a new case is a new row. A backend is launched once, with the cases
of the tests that were selected: `pytest tests/distributed -k ddp-lora` makes only those runs.
"""

import functools
import json
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from launches import Backend, Case, Launches, on_their_backends
from support import (
    ADAM,
    OBJECTIVES,
    ROOT,
    assert_follows,
    assert_same_run,
    assert_same_update,
    cli,
    load,
    refusal,
    train,
    with_objective,
)

DDP, ZERO1, ZERO2 = Backend("ddp", 2, "ddp"), Backend("zero1", 2, "zero1"), Backend("zero2", 2, "zero2")
ZERO3, FSDP2 = Backend("zero3", 3, "zero3"), Backend("fsdp2", 3, "fsdp2")  # on three ranks, shards need padding
OFFLOAD, USERS = Backend("zero3_offload", 2, "zero3"), Backend("users_config", 2, "zero3", config="mine.yaml")
HSDP = Backend("hsdp", 4, "hsdp", nodes=2)
MAIN = (DDP, ZERO2, ZERO3, FSDP2)
SHIPPED = (*MAIN, ZERO1, OFFLOAD)  # the last two differ from zero2 and zero3 only in the update

USERS_DEEPSPEED = {
    "train_batch_size": 64,
    "gradient_clipping": 1e-3,
    "bf16": {"enabled": True},
    "optimizer": {"type": "Adam"},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": "auto"},
}
TWO_RATES = """
import torch
from accel_train import plugin

@plugin.OPTIMIZERS.register("two_rates")
class TwoRates(plugin.OPTIMIZERS["sgd"]):
    def build(self, parameters):
        hidden = [each for each in parameters if plugin.role_of(each) is plugin.Role.MATRIX]
        others = [each for each in parameters if plugin.role_of(each) is not plugin.Role.MATRIX]
        return torch.optim.SGD([{"params": hidden}, {"params": others, "lr": 0.0}], lr=self.lr)
"""
COUNTS_ROUNDED = """
from accel_train import plugin

@plugin.TASKS.register("gathered")
class Gathered(plugin.TASKS["causal_lm"]):
    def loss(self, network, inputs):
        weight = network.head.weight
        return super().loss(network, inputs)[0], {"unrounded": (weight != weight.bfloat16()).sum()}
"""


def of(name, changes=None, **options):
    """The settings of `job(name, **options)`, with changes."""
    return lambda job: job(name, **options) | (changes or {})


def objective(name, changes, **options):
    return lambda job: with_objective(job, name, **options) | changes


SPLIT = {"train.batch_size": 5, "train.micro_batch_size": 1, "optimizer.max_grad_norm": 0.5}
AS_PLAIN_PYTORCH = [
    Case("gpt2", of("gpt2", SPLIT), (*SHIPPED, HSDP)),
    Case("flan", of("flan", SPLIT), SHIPPED),
    Case("deberta", of("deberta", SPLIT), SHIPPED, fast_path=False),
    Case("spans", of("spans", SPLIT), MAIN),
    Case("idle_rank", of("llama", {"train.batch_size": 1, "train.gradient_checkpointing": True}), SHIPPED),
    # The user's config takes ZeRO 3 through these three.
    *(Case(name, of(name, SPLIT), (DDP, ZERO2, FSDP2)) for name in ("bert", "summaries", "labels")),
    *(Case(f"{name}_unsplit", of(name), (USERS,)) for name in ("bert", "gpt2", "summaries", "flan", "labels")),
]

LORA = {"model.lora.rank": 3, "task.bos_token": "<|start|>", "train.gradient_checkpointing": True}
CLIPPED = {"optimizer.lr": 0.5, "optimizer.max_grad_norm": 0.05, "train.steps": 2}
GENERATING = {"data.validation_fraction": 0.1, "eval.generate_examples": 1, "generation.max_new_tokens": 2}
MUON = {"optimizer.name": "muon", "optimizer.lr": 0.01, "optimizer.eps": 1e-5, "optimizer.weight_decay": 0.1}
ADAFACTOR = {"optimizer.name": "adafactor", "optimizer.lr": 0.01}
EVERY_OPTION = {"optimizer.beta1": 0.9, "optimizer.scale_parameter": True, "optimizer.weight_decay": 0.1}
ROUTER = {"model.config.router_aux_loss_coef": 0.7}
VALIDATED = {"data.validation_fraction": 0.3}
UNEVEN = VALIDATED | {"eval.generate_examples": 5, "train.micro_batch_size": 1, "train.steps": 1}
UNEVEN |= {"generation.max_new_tokens": 3, "generation.num_beams": 2}  # one rank has a prompt more than the others
SCORED = {"eval.generate_examples": 4, "checkpoint.best": "pearson"}  # which predicts before any other pass
PLUGIN = {"objectives.py": OBJECTIVES}
AS_ONE_PROCESS = [
    Case("lora", of("gpt2", LORA | CLIPPED | GENERATING), SHIPPED),
    Case("generating", of("flan", UNEVEN), (FSDP2, USERS, HSDP)),
    Case("lora_llama", of("llama", LORA), (USERS,)),
    Case("frozen", of("flan", {"model.freeze": "shared,lm_head,encoder.block.0", "train.steps": 2}), SHIPPED),
    # With 5 examples a step some rank has a filler, and with 2 each has one micro-batch, or only a filler.
    Case("router", of("mixtral", ROUTER | SPLIT), (*SHIPPED, USERS)),
    Case("router_in_one_pass", of("mixtral", ROUTER | {"train.batch_size": 2}), MAIN),
    Case("step_loss", objective("neighbours", SPLIT | VALIDATED | SCORED), (*SHIPPED, USERS), files=PLUGIN),
    Case("preferences", of("preferences", SPLIT | VALIDATED), MAIN),
    Case("distilled", lambda job: job("llama") | SPLIT | {"distill.teacher": job("gpt2")["model.name"]}, MAIN),
    Case("embeddings", of("embeddings", SPLIT | VALIDATED), MAIN),
    Case("qlora", of("gpt2", LORA | GENERATING | {"model.quantize": "nf4", "train.steps": 2}), MAIN),
    Case("muon", of("gpt2", MUON), (DDP, FSDP2, HSDP)),
    Case("muon_experts", of("mixtral", MUON), (FSDP2,)),
    Case("adafactor", of("flan", ADAFACTOR), (FSDP2, HSDP)),
    Case("adafactor_experts", of("mixtral", ADAFACTOR | EVERY_OPTION), (FSDP2,)),
    Case("log_probs", objective("likelihood", SPLIT), (*MAIN, USERS), files=PLUGIN),
]

LORA_BF16 = {"model.lora.rank": 3, "model.lora.dropout": 0.1, "train.precision": "bf16", "train.steps": 2}
RESUMED = [
    Case("dropout", of("bert", ADAM | {"train.steps": 5}, dropout=0.1), SHIPPED, resumes_at=2),
    Case("step_loss_dropout", objective("neighbours", ADAM | SPLIT, dropout=0.1), MAIN, files=PLUGIN, resumes_at=2),
    Case("muon_resumed", of("gpt2", MUON), (DDP, FSDP2), resumes_at=2),
    Case("lora_bf16", of("labels", ADAM | LORA_BF16), (ZERO3, FSDP2), resumes_at=1),  # gathers bf16 with fp32
]

HALF_PRECISION = [
    Case(each, of("gpt2", GENERATING | {"train.precision": each}), (*SHIPPED, USERS)) for each in ("bf16", "fp16")
]
FULL_PRECISION = Case("fp32", of("gpt2", GENERATING), ())
GATHERED = Case(
    "gathered",
    of(
        "llama",
        {"plugins": "./gathered.py", "task.name": "gathered", "train.precision": "bf16", "train.steps": 2}
        | {"model.freeze": "layers.0", **ADAM},
    ),
    (FSDP2, USERS),  # the shipped ZeRO 3 keeps tensors as small as these whole
    files={"gathered.py": [COUNTS_ROUNDED]},
    resumes_at=1,
)

REFUSED = [
    Case(
        "layerdrop",
        of("bart", {"model.config.encoder_layerdrop": 0.3}),
        (DDP,),
        remedy="Add model.config.encoder_layerdrop=0",
    ),
    Case("whole", of("t5", {"optimizer.name": "openai_adam"}), (FSDP2,), remedy="or launch with the ddp config"),
    Case("flat", of("t5", MUON), (ZERO2,), remedy="or launch with the fsdp2 or the ddp config"),
]

MOVED = Case(
    "moved",
    of("flan", ADAM | {"train.steps": 6, "data.validation_fraction": 0.2, "eval.generate_examples": 3}),
    (*SHIPPED, HSDP),
    takes_over=(2, 4),
)
MOVED_WHOLE = [
    Case(f"moved_{name}", of("llama", own | {"train.steps": 6}), backends, takes_over=(2, 4))
    for name, own, backends in [("muon", MUON, (DDP, FSDP2)), ("adafactor", ADAFACTOR | EVERY_OPTION, (FSDP2,))]
]
RATES = Case(
    "two_rates",
    of("bert", {"plugins": "./two_rates.py", "optimizer.name": "two_rates", "train.steps": 2}),
    SHIPPED,
    files={"two_rates.py": [TWO_RATES]},
    resumes_at=1,
)
OVERFLOWING = Case(
    "overflowing",
    of("bert", {"train.precision": "fp16", "train.batch_size": 1, "data.max_length": 3, "train.steps": 10}),
    SHIPPED,
)
FROM_SCRATCH = Case("from_scratch", of("bert", {"model.pretrained": False, "tokenizer.vocab_size": 200}), MAIN)
OVERFITTING = Case(
    "overfitting",
    of(
        "flan",
        {"data.train": "one.tsv", "data.validation": "others.tsv", "train.steps": 12, "eval.every": 2}
        | {"eval.generate_examples": 2, "generation.max_new_tokens": 4, "model.freeze": "decoder.final_layer_norm"}
        | {**ADAM, "optimizer.lr": 0.03},
    ),
    MAIN,
    files={"one.tsv": ["the\tthe value"], "others.tsv": ["the\tthe class of a name", "a\tb c"]},
)
TRAINED = [*AS_PLAIN_PYTORCH, *AS_ONE_PROCESS, *RESUMED, *HALF_PRECISION]
TRAINED += [MOVED, *MOVED_WHOLE, RATES, OVERFLOWING, FROM_SCRATCH, OVERFITTING, GATHERED]


@pytest.fixture(scope="module")
def _shared(request, job_in, tmp_path_factory):
    """A folder, and the launches that are made in it. A backend that is selected with no case gets them all."""
    tests = [item for item in request.session.items if item.path == request.path and hasattr(item, "callspec")]
    chosen = [(test.callspec.params.get("backend"), test.callspec.params.get("case")) for test in tests]
    pairs = [(backend, case) for backend, case in chosen if case]
    bare = {backend for backend, _ in chosen} - {backend for backend, _ in pairs}
    pairs += [(backend, case) for case in TRAINED + REFUSED for backend in case.backends if backend in bare]
    with chdir(folder := tmp_path_factory.mktemp("launches")):
        Path("ds.json").write_text(json.dumps(USERS_DEEPSPEED))
        Path(USERS.config).write_text("distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}")
        return folder, Launches(pairs, functools.partial(job_in, folder))


@pytest.fixture
def launches(_shared, monkeypatch, forget_plugins):
    folder, launches = _shared
    monkeypatch.chdir(folder)
    # Or DeepSpeed spends seconds in each process to import the compiler, for an optimizer that we do not use.
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    return launches


def assert_close_runs(run, other, settings):
    counts = ("train/router_loss", "train/rivals", "train/log_prob", "eval/rivals", "eval/pearson")
    for metric in ("train/loss", "train/grad_norm", "train/tokens", "eval/loss", "eval/chrf", *counts):
        assert run.values(metric) == pytest.approx(other.values(metric), rel=2e-4), metric
    if run.values("eval/chrf") or "generation.max_new_tokens" in settings:  # the outputs are texts
        assert (run.folder / "samples.jsonl").read_text() == (other.folder / "samples.jsonl").read_text()
    start = load(settings["model.name"])
    got, expected = (load(each.model).state_dict() for each in (run, other))
    if settings.get("task.name") == "neighbours":
        start = start.base_model
        start.pooler = load(other.model).pooler  # which is new, and unused
    if "task.bos_token" in settings:
        start.resize_token_embeddings(start.config.vocab_size + 1)
    assert_same_update(got, expected, start.state_dict())


@pytest.mark.launch
@pytest.mark.parametrize("backend", [*SHIPPED, USERS, HSDP], ids=lambda backend: backend.name)
def test_a_launch_ends_without_warnings(launches, backend):
    status, log = launches.outcome(backend)
    is_refused = any(case.remedy for case in launches.cases(backend))
    assert status == int(is_refused), log
    before_refusal = log.partition("Error: ")[0] if is_refused else log
    assert not any(noise in before_refusal for noise in ("FutureWarning", "UserWarning", "Traceback")), log


@on_their_backends(*TRAINED)
def test_a_run_records_how_it_was_made(launches, backend, case):
    for resumed in {False, bool(case.resumes_at)}:
        facts = launches.run(backend, case, resumed).facts
        assert (facts["backend"], facts["world_size"]) == (backend.kind, backend.processes)
        assert facts["fast_path"] == case.fast_path


@on_their_backends(*AS_PLAIN_PYTORCH)
def test_it_trains_as_plain_pytorch(launches, backend, case):
    assert_follows(launches.run(backend, case), launches.plain_pytorch(case))


@on_their_backends(*AS_ONE_PROCESS)
def test_it_trains_as_one_process(launches, backend, case):
    assert_close_runs(launches.run(backend, case), launches.alone(case), launches.settings(backend, case))


@on_their_backends(*RESUMED, GATHERED)
def test_it_resumes_exactly(launches, backend, case):
    assert_same_run(launches.run(backend, case, resumed=True), launches.run(backend, case))


@on_their_backends(MOVED, *MOVED_WHOLE)
def test_a_run_moves_from_one_process_to_several_and_back(launches, backend, case, tmp_path):
    settings, folder = launches.settings(backend, case), tmp_path / "run"
    shutil.copytree(launches.run(backend, case).folder, folder, symlinks=True)
    finished = train(folder, settings)
    assert "step-000004" in finished.messages
    assert_close_runs(finished, launches.alone(case), settings)


@on_their_backends(RATES)
def test_each_group_of_parameters_keeps_its_rate_on_resuming(launches, backend, case):
    before = load(launches.settings(backend, case)["model.name"]).state_dict()
    after = launches.run(backend, case, resumed=True).weights()
    assert all(
        tensor.equal(before[name]) == (tensor.ndim == 1 or "embeddings" in name) for name, tensor in after.items()
    )


@on_their_backends(*HALF_PRECISION)
def test_mixed_precision_is_real_and_close(launches, backend, case):
    mixed, full = launches.run(backend, case), launches.alone(FULL_PRECISION)
    assert mixed.values("train/loss") != pytest.approx(full.values("train/loss"), rel=1e-6)
    assert mixed.values("train/loss") == pytest.approx(full.values("train/loss"), rel=0.01)
    assert mixed.values("train/grad_norm") == pytest.approx(full.values("train/grad_norm"), rel=0.05)


@on_their_backends(GATHERED)
def test_weights_are_gathered_in_the_runs_precision_and_saved_in_fp32(launches, backend, case):
    run, base = launches.run(backend, case), load(launches.settings(backend, case)["model.name"]).state_dict()
    assert run.values("train/unrounded") == [0, 0]
    for name, weight in run.weights().items():
        assert not weight.equal(weight.bfloat16().float()), name
        assert weight.equal(base[name]) == ("layers.0" in name), name


@on_their_backends(OVERFLOWING)
def test_fp16_skips_the_steps_that_overflow(launches, backend, case):
    assert 0 < launches.run(backend, case).values("train/skipped_steps")[-1] < 10


@on_their_backends(FROM_SCRATCH)
def test_random_weights_start_as_in_one_process(launches, backend, case, tmp_path):
    """The reference is not shared, since it needs the tokenizer that this launch trained and left in its cache."""
    run = launches.run(backend, case)
    alone = train(tmp_path / "alone", launches.settings(backend, case))
    assert run.values("train/loss") == pytest.approx(alone.values("train/loss"), rel=1e-5)


@on_their_backends(OVERFITTING)
def test_the_best_weights_are_kept_and_exported(launches, backend, case):
    run = launches.run(backend, case)
    step, loss = min(run.series("eval/loss"), key=lambda pair: pair[1])
    assert step < 12
    for weights in ([], ["--checkpoint", "best"]):
        assert json.loads(cli("eval", run.folder, *weights).stdout)["eval/loss"] == pytest.approx(loss, rel=1e-5)


@on_their_backends(*REFUSED)
def test_a_refusal_is_said_once_and_before_the_launchers_traceback(launches, backend, case):
    status, log = launches.outcome(backend)
    before, _, ending = log.partition("Error: ")
    assert (status, ending.count(case.remedy)) == (1, 1), log
    assert case.remedy in ending.split("\n")[0]
    assert "Traceback" not in before


@pytest.mark.launch
@pytest.mark.parametrize("backend", [USERS], ids=lambda backend: backend.name)
def test_a_users_deepspeed_config_yields_to_the_recipe_and_says_so(launches, backend):
    _, log = launches.outcome(backend)
    for key in ("train_batch_size", "gradient_clipping", "bf16", "optimizer"):
        assert f"config's {key} is set aside" in log


def test_zero_without_deepspeed_names_the_extra(job, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    assert f"pip install -e '{ROOT}[deepspeed]'" in refusal("train", **job("bert"))
