"""Logs a run to Weights & Biases, as one W&B run however often it resumes."""

import os
import re
import secrets
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import yaml

from accel_train.config.privacy import published_recipe, shown_facts, shown_settings, without_secrets
from accel_train.config.settings import LogSettings, Settings, sweep_trial
from accel_train.console import say
from accel_train.errors import RunError, UserError
from accel_train.files import read_json, sync, write_json
from accel_train.metrics.classes import is_detail
from accel_train.registry import CALLBACKS
from accel_train.runs.folder import SETTINGS_FILE, RunFolder
from accel_train.runs.integrity import require_intact, write_digests
from accel_train.tracking.callbacks import Callback, RunInfo

AXIS, SAMPLES = "step", "samples"
_POSITION = "position"
"""This field numbers a run's rows. It rises even within a step, so the last one tells which rows W&B has."""
_ORDER_IN_A_STEP = {"train": 0, "eval": 1, SAMPLES: 2, "test": 3}
_RUN_KEYS = ("total_steps", "world_size", "backend", "precision", "fast_path", "train_records", "versions")
_FINISH_SECONDS = 600
_SLOWEST_BYTES_PER_SECOND = 2**19
"""The client retries for days, so an upload that is slower than this is taken to have failed."""
_UPLOADED = "uploaded"


@CALLBACKS.register("wandb")
class WandB(Callback):
    """Sends W&B a run's metrics. W&B cannot take a row back, so a resumed run sends only what follows its last row."""

    @classmethod
    def check(cls, settings: Settings) -> None:
        _check_usable()

    def on_start(self, run: RunInfo) -> None:
        self._run, self._defined, self._is_preempted = run, {AXIS, _POSITION}, False
        self._client = _init_client(run)
        for name in self._defined:
            self._client.define_metric(name, hidden=True)
        self._position = self._last_position() if run.resumed or self._client.resumed else 0
        _print_location(self._client)
        if (ahead := self._position // len(_ORDER_IN_A_STEP)) > run.step:
            say(f"W&B has this run up to step {ahead} already, and is sent the steps after that.")
        for row in RunFolder(run.folder).metrics:
            self.on_metrics(row.pop("step"), row)

    def on_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        group = next(iter(metrics), "").partition("/")[0]
        position = step * len(_ORDER_IN_A_STEP) + _ORDER_IN_A_STEP.get(group, 0)
        if position <= self._position:
            return
        metrics = self._sendable(metrics)
        for name in metrics.keys() - self._defined:
            self._client.define_metric(name, step_metric=AXIS)
            self._defined.add(name)
        # W&B drops a second row at one step, so its own step only orders the rows. Offline it would begin again at 0.
        own_step = None if _is_online() else position
        self._client.log({**metrics, AXIS: step, _POSITION: position}, step=own_step, commit=True)
        self._position = position

    def on_samples(self, step: int, samples: Sequence[Mapping[str, str]]) -> None:
        if self._run.settings.log.samples:
            self.on_metrics(step, {SAMPLES: _table([{AXIS: step, **sample} for sample in samples])})

    def on_preemption(self) -> None:
        self._is_preempted = True
        self._client.mark_preempting()

    def on_end(self, status: str, summary: Mapping[str, float]) -> None:
        summary = self._sendable(summary)
        try:
            self._client.summary.update({**summary, "status": status})
            if status == "finished" and self._run.settings.log.model:
                self._upload(summary)
        finally:
            # W&B takes an exit code of 0 for a finished run, and then does not requeue it.
            self._client.finish(exit_code=int(status == "failed" or (status == "stopped" and self._is_preempted)))
        if not self._client.disabled:
            self._save_position()

    def _sendable(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """The scores of each class are named after the labels, which are text of the data."""
        with_labels = self._run.settings.log.samples
        return {
            key: value for key, value in metrics.items() if not is_detail(key) or (with_labels and "/class/" in key)
        }

    def _upload(self, summary: Mapping[str, float]) -> None:
        artifact = _model_artifact(self._run, summary)
        seconds = _FINISH_SECONDS + artifact.size // _SLOWEST_BYTES_PER_SECOND
        self._client.log_artifact(artifact)
        if _is_online():
            artifact.wait(seconds)  # nothing else tells of a failure
        RunFolder(self._run.folder).record(**{_UPLOADED: not self._client.disabled})

    def _last_position(self) -> int:
        """Returns the position of the last row that W&B is sure to have. Offline, the client cannot tell."""
        if _is_online():
            return self._client.summary.get(_POSITION, 0)
        return read_json(self._position_file) if self._position_file.is_file() else 0

    def _save_position(self) -> None:
        """Notes the position once the client has finished. Until then, a kill loses the rows in its buffer."""
        with suppress(OSError):  # without the note, rows are only sent again
            sync(Path(self._client.settings.sync_file))
            write_json(self._position_file, self._position)

    @property
    def _position_file(self) -> Path:
        return Path(self._client.settings.wandb_dir, f"position-{self._client.id}.json")


def ensure_uploaded(settings: Settings, folder: RunFolder) -> None:
    """Uploads a finished run's model if `log.model` asks for that and W&B does not have it, or else fails."""
    facts, log = shown_facts(folder.metadata()), settings.log
    if not (log.model and "wandb" in log.active_trackers and facts.get("status") == "finished") or facts.get(_UPLOADED):
        return
    step, tracker = facts["step"], WandB()
    tested = {key: value for row in folder.metrics for key, value in row.items() if key.startswith("test/")}
    scores = folder.scores_at(facts["best"]["step"] if facts["best"] else step) | tested
    try:
        tracker.on_start(
            RunInfo(facts["name"], facts["id"], folder.path, settings, step, facts["total_steps"], True, facts)
        )
        tracker.on_end("finished", scores)
    except Exception as error:  # the client has no one type of error
        raise RunError(
            f"log.model=true, and the model was not uploaded to W&B ({type(error).__name__}: {error}). The run has "
            f"finished, and its model is in {folder.model}. The same command tries only the upload again."
        ) from error


def is_ready(log: LogSettings) -> bool:
    """Returns whether W&B is on, and raises `UserError` if it is on but cannot work."""
    if "wandb" in log.active_trackers:
        _check_usable()
    return "wandb" in log.active_trackers


def log_table(log: LogSettings, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Makes a W&B run that holds one table."""
    import wandb

    # With an id of its own, or it would overwrite the run that WANDB_RUN_ID names.
    with wandb.init(name=name, job_type=name, id=secrets.token_hex(6), **_options(log)) as client:
        client.log({name: _table([without_secrets(row) for row in rows])})
        _print_location(client)


def require_login(otherwise: str) -> None:
    """Raises `UserError` unless W&B has a login. `otherwise` is the alternative that the message offers."""
    import wandb

    try:
        # Unverified, since a run that is requeued while W&B is down should still train.
        logged_in = wandb.run is not None or wandb.login(prompt=False, verify=False)
    except wandb.Error as error:
        raise UserError(f"W&B cannot log in: {str(error).rstrip('.')}. Run `wandb login`, or {otherwise}.") from None
    if not logged_in:
        raise UserError(f"W&B has no login here. Run `wandb login` or set WANDB_API_KEY, or {otherwise}.")


def _init_client(run: RunInfo) -> Any:
    """Starts or resumes this run's own W&B run."""
    import wandb

    facts = {"run": {key: run.facts[key] for key in _RUN_KEYS}}
    options: dict[str, Any] = _options(run.settings.log) | {
        "name": os.environ.get("WANDB_NAME") or run.name,
        "dir": os.environ.get("WANDB_DIR") or run.folder,
        "config": shown_settings(run.settings.model_dump(mode="json") | facts),
    }

    def start(run_id: str | None, resume: Literal["allow", "never"]) -> Any:
        return wandb.init(id=run_id, resume=resume if _is_online() else None, **options)

    if sweep_trial():
        return start(None, "allow")  # the agent gives its own id
    if run.resumed or run.id != os.environ.get("WANDB_RUN_ID"):
        return start(run.id, "allow")
    with suppress(wandb.errors.UsageError):
        return start(run.id, "never")
    RunFolder(run.folder).record(id=(fresh := secrets.token_hex(6)))
    say(f"WANDB_RUN_ID={run.id} is another run's, so this one has the id {fresh}.")
    return start(fresh, "allow")


def _check_usable() -> None:
    try:
        online = _is_online()
    except ImportError:
        raise UserError("W&B is on, and is not installed. Run `pip install wandb`, or add log.trackers=[].") from None
    except Exception as error:
        raise UserError(f"W&B cannot start: {error}\nCheck the WANDB_ variables, or add log.trackers=[].") from None
    if online:
        require_login(otherwise="set WANDB_MODE=offline, or add log.trackers=[]")


def _print_location(client: Any) -> None:
    say(f"W&B: {client.url}" if _is_online() else f"W&B: offline, in {Path(client.dir).parent}")


def _is_online() -> bool:
    import wandb

    return wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")


def _options(log: LogSettings) -> dict[str, Any]:
    """Returns the arguments of `wandb.init` that every kind of run shares."""
    # The metadata holds the command line, and the console quotes the data: either may hold what is private.
    settings: dict[str, Any] = {"x_disable_meta": True, "console": "off", "silent": True}
    settings["finish_timeout"] = _FINISH_SECONDS  # or an outage holds the machines for ever
    return {"project": None if sweep_trial() else log.wandb_project, "reinit": "finish_previous", "settings": settings}


def _table(rows: Sequence[Mapping[str, Any]]) -> Any:
    import wandb

    columns = list(dict.fromkeys(key for row in rows for key in row))
    return wandb.Table(
        columns=columns, data=[[row.get(key) for key in columns] for row in rows], allow_mixed_types=True
    )


def _model_artifact(run: RunInfo, summary: Mapping[str, float]) -> Any:
    import wandb

    name = re.sub(r"[^A-Za-z0-9_.-]", "-", run.name)[:128]
    artifact, folder = wandb.Artifact(name, type="model", metadata=dict(summary)), RunFolder(run.folder).model
    require_intact(folder)
    with TemporaryDirectory() as scratch:
        staged = Path(shutil.copytree(folder, Path(scratch, "model"), copy_function=_link_if_weights))
        settings = staged / SETTINGS_FILE  # they go as they do in an export
        settings.write_text(published_recipe(yaml.safe_load(settings.read_bytes())), "utf-8")
        write_digests(staged)
        artifact.add_dir(str(staged))  # which takes a copy
    return artifact


def _link_if_weights(source: str, target: str) -> None:
    if source.endswith(".safetensors"):
        Path(target).symlink_to(Path(source).resolve())
    else:
        shutil.copyfile(source, target)
