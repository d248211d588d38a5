"""Drives the command as a user would, and works out the right answers in plain PyTorch."""

import functools
import json
import os
import random
import socket
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file

from accel_train.cli.main import main
from accel_train.data.progress import Meter
from accel_train.data.records import chunks
from accel_train.data.tokens.building import Encoding, write_shard
from accel_train.data.tokens.cache import TokenCache
from accel_train.data.tokens.index import IndexWriter
from accel_train.files import shipped
from accel_train.training import metrics

ROOT = Path(__file__).parents[1]
PATIENCE = 600  # seconds; only a hang takes this long
OBJECTIVES = (ROOT / "tests/objectives.py").read_text().split("\n")
ADAM = {"optimizer.name": "adamw", "optimizer.lr": 1e-3, "optimizer.eps": 1e-5, "optimizer.weight_decay": 0.1}

metrics.peak_flops = functools.cache(metrics.peak_flops)  # measuring it takes longer than a tiny run's steps


def words(settings):
    return [f"{key}={'null' if value is None else value}" for key, value in settings.items()]


def with_objective(job, name, **options):
    """Settings for a task of objectives.py, which has to be in the working folder."""
    settings = job({"neighbours": "bert", "likelihood": "llama", "regression": "bert"}[name], **options)
    recipe = "causal_lm" if name == "likelihood" else "mlm_continue"
    return settings | {"recipe": recipe, "plugins": "./objectives.py", "task.name": name, "data.shuffle": False}


def cli(*arguments, status=0, **settings):
    """Runs `accel-train` in this process."""
    result = CliRunner().invoke(main, [*map(str, arguments), *words(settings)], catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def refusal(*arguments, **settings):
    return cli(*arguments, status=2, **settings).stderr


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def write_lines(path, rows):
    Path(path).write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows), "utf-8")
    return path


def cached(folder, records, encode, vocab_size=100, shards=1, **options):
    """The token cache of these records, in that many shards."""
    index, size = IndexWriter(folder), -(-len(records) // shards)
    for start in range(0, len(records), size):
        (shard := folder / f"shard-{start}").mkdir()
        write_shard(shard, chunks(records[start : start + size]), Encoding(encode, vocab_size, **options), Meter(0))
        index.begin(shard)
        index.take()
    index.finish()
    return TokenCache.open(folder)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def preview(settings, count=100_000):
    return json_lines(cli("preview", "--json", "--count", count, **settings).stdout)


def one_epoch(settings):
    """Every example, in the order of the file."""
    return preview(settings | {"data.shuffle": False, "train.steps": None, "train.epochs": 1})


class Run:
    def __init__(self, folder, messages=""):
        self.folder, self.model, self.messages = Path(folder), Path(folder, "model"), messages

    @property
    def facts(self):
        return json.loads((self.folder / "run.json").read_text())

    @property
    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in self.folder.glob("checkpoints/step-*"))

    def series(self, metric):
        path = self.folder / "metrics.jsonl"
        rows = json_lines(path.read_text().rpartition("\n")[0]) if path.exists() else []
        return [(row["step"], row[metric]) for row in rows if metric in row]

    def values(self, metric):
        return [value for _, value in self.series(metric)]

    def weights(self):
        return load_file(self.model / "model.safetensors")


def train(folder, settings):
    return Run(folder, cli("train", **settings, output_dir=folder).stderr)


def use_mock_credentials(monkeypatch):
    """For S3 on loopback: nothing of the caller's own AWS set-up is read."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def free_port():
    """Below the ports that the kernel hands out, lest another test get it while the launcher is starting."""
    for port in random.SystemRandom().sample(range(20_000, 32_000), 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no free port")


@contextmanager
def launched(runs, config="ddp", processes=2, flags=(), port=None, prefix=()):
    """`accelerate launch` in the background, of words or of settings by folder. None of it outlives the block."""
    commands = [runs] if isinstance(runs, list) else [words(runs[folder] | {"output_dir": folder}) for folder in runs]
    program = ["-m", "accel_train", *commands[0]]
    if len(commands) > 1:
        program = [
            Path(__file__).with_name("many_runs.py"),
            write_lines(Path.cwd() / f"{time.time_ns()}.json", [commands]),
        ]
    command = [
        *prefix,
        *(sys.executable, "-m", "accelerate.commands.launch", "--config_file", shipped("accelerate_configs")[config]),
        *("--num_processes", processes, "--main_process_port", port or free_port(), *flags, *program),
    ]
    log = Path(f"{time.time_ns()}.log")
    with log.open("w") as output:
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=output, start_new_session=True)
    process.log = log
    try:
        yield process
    finally:
        kill(process)


def kill(process):
    if process.poll() is None:
        family = [*process.children(recursive=True), process]
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        psutil.wait_procs(family, timeout=3)


def launch(*arguments, status=0, **options):
    """Returns what it printed."""
    with launched(*arguments, **options) as process:
        assert process.wait(PATIENCE) == status, process.log.read_text()
    return process.log.read_text()


def wait_for_step(process, folder, step):
    deadline = time.monotonic() + PATIENCE
    while len(Run(folder).series("train/loss")) < step:
        assert process.poll() is None, process.log.read_text()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def load(folder):
    name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model


def roughened(model):
    """Fresh biases and norms are constants, and fresh attention is nearly uniform: both hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def llama_with(tokenizer, shape, folder):
    """Saves a random model of that folder's shape, with room for the tokenizer's added tokens."""
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(shape, vocab_size=len(tokenizer))
    roughened(transformers.LlamaForCausalLM(config)).save_pretrained(folder)
    return folder


def label_logits(model, example):
    """Returns the logits at an example's labels, and those labels. It goes unpadded through the stock model."""
    inputs = {key: torch.tensor([value]) for key, value in example.items()}
    labels = (inputs["labels"] if model.config.is_encoder_decoder else inputs.pop("labels")).flatten()
    logits = model(**inputs, attention_mask=torch.ones_like(inputs["input_ids"])).logits.flatten(0, -2)
    if model.can_generate() and not model.config.is_encoder_decoder:
        logits, labels = logits[:-1], labels[1:]
    return logits[labels != -100], labels[labels != -100]


def mean_loss(model, examples):
    """Per label."""
    logits, labels = zip(*(label_logits(model, example) for example in examples), strict=True)
    return torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat(labels))


class Trajectory(NamedTuple):
    losses: list
    norms: list
    start: dict
    end: dict


def train_in_plain_pytorch(settings, objective=mean_loss):
    """For `job`'s settings: SGD at a constant rate, since Adam would hide a wrongly scaled gradient."""
    model, start = load(settings["model.name"]), load(settings["model.name"]).state_dict()
    size, steps = settings["train.batch_size"], settings["train.steps"]
    examples, losses, norms = preview(settings), [], []
    for step in range(steps):
        model.zero_grad()
        loss = objective(model, examples[step * size : (step + 1) * size])
        loss.backward()
        limit = settings["optimizer.max_grad_norm"] or torch.inf
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), limit).item())
        losses.append(loss.item())
        torch.optim.SGD(model.parameters(), settings["optimizer.lr"]).step()
    return Trajectory(losses, norms, start, model.state_dict())


def assert_follows(run, trajectory):
    torch.testing.assert_close(run.values("train/loss"), trajectory.losses, rtol=1e-4, atol=0)
    torch.testing.assert_close(run.values("train/grad_norm"), trajectory.norms, rtol=1e-3, atol=0)
    assert_same_update(load(run.model).state_dict(), trajectory.end, trajectory.start)


def assert_trains_as_plain_pytorch(run, settings, objective=mean_loss):
    assert_follows(run, train_in_plain_pytorch(settings, objective))


def assert_same_update(got, expected, start):
    """Each tensor has moved from `start` as expected, give or take a small share of that move."""
    for name, wanted in expected.items():
        assert (got[name] - wanted).norm() <= 2e-3 * (wanted - start[name]).norm() + 5e-7 * wanted.norm(), name


def assert_same_run(run, other):
    assert run.facts["status"] == "finished"
    assert run.series("train/loss") == other.series("train/loss")
    torch.testing.assert_close(run.weights(), other.weights(), rtol=0, atol=0)
