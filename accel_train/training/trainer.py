"""The trainer takes a run from its first step, or its checkpoint, to its final model."""

import math
import shlex
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from operator import attrgetter

import torch
from transformers.dynamic_module_utils import init_hf_modules

from accel_train.config.merging import LENGTH_KEYS
from accel_train.config.resolving import RunRequest
from accel_train.config.settings import Settings
from accel_train.console import quote, say, warn
from accel_train.data.corpus import Corpus
from accel_train.distributed.hardware import Hardware
from accel_train.distributed.parallelize import launched_backend, parallelize, replicate_frozen
from accel_train.distributed.world import World
from accel_train.errors import RunError, UserError, suggest
from accel_train.metrics.scorers import sign_of
from accel_train.models.networks.base import Distillation
from accel_train.models.weights import read_tensors
from accel_train.optim.schedules import Schedule
from accel_train.plan.memory import MemoryPlanner
from accel_train.plan.plan import Plan, make_plan
from accel_train.plan.summary import describe_plan
from accel_train.runs.checkpoints import Best, TrainState, require_best, saved_state
from accel_train.runs.folder import RunFolder
from accel_train.runs.integrity import find_model_damage
from accel_train.runs.resume import StartingPoint
from accel_train.tasks.base import has_own_loss
from accel_train.tracking.progress import ProgressDisplay, describe_metrics, describe_sample
from accel_train.training.checkpointing import Checkpointer
from accel_train.training.evaluation import Evaluation, Evaluator, Interrupted
from accel_train.training.judging.finished_run import judge_run
from accel_train.training.loop import Loop, StepInfo
from accel_train.training.metrics import Diverged, Logger, Meter
from accel_train.training.recorder import Recorder
from accel_train.training.reference import Reference
from accel_train.training.saving import write_adapter, write_final_model
from accel_train.training.scoring import SAMPLES_KEPT
from accel_train.training.stopping import Stopper


class Trainer:
    """Decides what happens between the steps: logging, validating, saving and stopping. Every rank has one."""

    def __init__(
        self,
        request: RunRequest,
        corpus: Corpus,
        world: World,
        start: StartingPoint,
        name: str,
        folder: RunFolder,
        stopper: Stopper,
    ) -> None:
        """Refuses all that can be refused, and writes none of the run's files."""
        settings, state = request.settings, start.state
        self._settings, self._state, self._world = settings, state, world
        self._name, self._folder, self._stopper = name, folder, stopper
        self._plan = plan = _plan_run(settings, corpus, world, start)
        precision = world.on_main(lambda: Hardware.choose(world.device, settings, plan.spec.config).precision)
        hardware = Hardware(world.device, precision)
        say(f"Run {name}, in {folder.path}", style="bold")
        processes = f"{world.size} processes, each on " if world.size > 1 else ""
        say(f"  device      {processes}{hardware.describe()}, in {hardware.precision}")
        describe_plan(plan, request)
        self._choose_kernels(hardware)

        custom_loss = has_own_loss(plan.stages[0].train.task)
        backend = parallelize(plan.spec, settings, world, hardware, launched_backend(), custom_loss=custom_loss)
        if plan.teacher:
            teacher = replicate_frozen(plan.teacher.model, settings, world, backend.hardware)
            classes = (
                torch.tensor(plan.teacher.classes, device=backend.hardware.device) if plan.teacher.classes else None
            )
            backend.network.distillation = Distillation(
                teacher, settings.distill.weight, settings.distill.temperature, classes
            )
        self._reference: Reference | None = None
        if plan.stages[0].train.task.needs_reference():
            with Reference(settings, corpus, backend, saved=start.checkpoint) as self._reference:
                self._plan = plan = self._reference.added_to_plan(plan)
        self._backend, memory = backend, MemoryPlanner(settings, backend)
        self._loop = Loop(plan, backend, memory, state)
        if start.checkpoint:
            if state.step > state.skipped_steps:
                self._loop.restore_optimizer(read_tensors(start.checkpoint, "optimizer"))
            say(f"Resuming from {start.checkpoint}.")

        scored = plan.stages[0].validation or plan.test
        if settings.eval.metrics and not scored:
            raise UserError("eval.metrics has nothing to score. Give data.validation or data.test.")
        self._evaluator = Evaluator(settings, backend, memory, scored, stopper.signalled) if scored else None
        self._best_by = self._best_metric(needed="checkpoint.best" in request.typed)
        self._latest: dict[str, Evaluation] = {}
        """They are by split. A run ends with a validation, so when it is judged they are of its last weights."""
        self._has_model = world.on_main(
            lambda: settings.resume != "restart" and folder.awaits_verdict() and not _has_lost_files(folder, settings)
        )
        self._meter = Meter(state, world)
        self._recorder = Recorder(name, folder, request, state, is_main=world.is_main)
        self._logger = Logger(settings, state, self._meter, self._recorder, world, backend.hardware)
        self._checkpointer = Checkpointer(folder, settings, backend, state, self._meter, plan.sampler.stage_ends)

    def run(self) -> None:
        """Trains until the run has finished or has to stop, and records which it was."""
        with self._stopper.listening():
            self._world.on_main(lambda: self._recorder.start(self._plan, self._backend))
            if reference := self._reference:
                self._world.on_main(lambda: reference.save(self._folder.reference))
            status, scores, stage = "stopped", dict[str, float](), self._state.stage
            try:
                self._train()
                if self._has_trained:
                    with suppress(Interrupted):
                        (scores, stage), status = self._finish(), "finished"
                if status == "stopped":
                    self._announce_preemption()
            except Exception:
                status = "failed"
                raise
            finally:
                self._recorder.end(status, scores, early=self._ends_early)
            if status == "finished" and self._evaluator:  # only now, so that nothing of the run depends on it
                judge_run(self._evaluator, self._plan, self._plan.stage(stage), self._latest, self._folder)
            self._say_how_it_ended(status)

    def _train(self) -> None:
        state = self._state
        if state.unvalidated and self._evaluator:
            self._validate()
            self._checkpointer.save()
        if state.unvalidated or self._is_past_stop or self._has_trained:
            return
        total = self._plan.sampler.total_steps
        with ProgressDisplay(state.step, total) as display, closing(self._loop.steps(self._stopper.signalled)) as steps:
            try:
                for info in steps:
                    self._logger.log(info, display)
                    self._validate_if_due(info)
                    if self._save_or_stop(info, display):
                        return
            except Diverged:
                self._checkpointer.commit()  # one that is still being written dates from before
                raise

    def _save_or_stop(self, info: StepInfo, display: ProgressDisplay) -> bool:
        """Saves if that is due or the run stops short, and returns whether this step was the last."""
        checkpointer = self._checkpointer
        checkpointer.watch_grace(info)
        wants_stop = self._stopper.wants_stop(info.step.number) or self._recorder.callbacks.should_stop
        votes = [wants_stop, checkpointer.is_overdue, checkpointer.is_writing, self._logger.is_stale]
        asked, overdue, writing, stale = map(bool, self._world.sum(votes))  # most steps have no other message
        if stale:
            self._logger.refresh(display)
        finishes = info.ends_run or self._ends_early
        last = finishes or asked
        if stops_short := last and not finishes:
            self._announce_preemption()
        if stops_short or checkpointer.is_due(info, anyway=last or overdue):
            checkpointer.save(wait=last)
        elif last or not writing:
            checkpointer.commit()
        return last

    def _validate_if_due(self, info: StepInfo) -> None:
        if info.stage.validation and (info.falls_on(self._settings.eval.every) or info.ends_run):
            self._meter.flush()
            self._state.unvalidated = True
            if info.ends_run and self._settings.checkpoint.keep != 0:
                self._checkpointer.save()  # it is due anyway, and so outlasts even a validation that kills the process
            self._validate()

    def _validate(self) -> None:
        """Does the validation that is due, unless a signal comes first: it may well outlast the grace period."""
        state = self._state
        dataset = self._plan.stage(state.stage).validation
        assert self._evaluator is not None
        assert dataset is not None
        with suppress(Interrupted):
            with self._saving_on_failure():
                self._latest["validation"] = evaluation = self._evaluator.evaluate(dataset)
                metrics, predictions = evaluation.metrics, evaluation.predictions
                say(f"step {state.step} validation: {describe_metrics(metrics)}")
                if predictions and dataset.task.reads("generation."):
                    quote(f"step {state.step} sample: {describe_sample(predictions[0].output.text)}")
                self._recorder.metrics(metrics, [each.as_texts() for each in predictions[:SAMPLES_KEPT]])
                score = metrics[self._best_by] if self._best_by else None
            state.unvalidated = False
            if self._best_by and score is not None:
                _note_score(state, self._best_by, score)

    def _finish(self) -> tuple[dict[str, float], str]:
        """Takes the best weights, scores the test set and writes the model. Returns its scores and its stage."""
        settings, state, folder, test = self._settings, self._state, self._folder, self._plan.test
        if state.skipped_steps == state.step:
            raise RunError("Every step overflowed fp16, and was skipped. Add train.precision=bf16 or fp32.")
        if state.skipped_steps:
            say(f"{state.skipped_steps:,} of the {state.step:,} steps overflowed fp16, and were skipped.")
        if self._ends_early:
            say(
                f"Finishing early, at step {state.step:,} of {self._plan.sampler.total_steps:,}: "
                f"{settings.checkpoint.best} has not improved, "
                f"with train.early_stopping={settings.train.early_stopping}."
            )
        chosen = self._load_best()
        with self._saving_on_failure() if chosen is state else nullcontext():  # the best weights have a checkpoint
            scores = folder.scores_at(chosen.step) if self._world.is_main else {}
            if self._evaluator and test:
                self._latest["test"] = self._evaluator.evaluate(test)
                tested = self._latest["test"].metrics
                say(f"test: {describe_metrics(tested)}")
                scores |= tested
                self._recorder.metrics(tested)
            if not self._has_model:
                write_adapter(folder.adapter, self._backend)  # first, since merging fails if the base has gone
                write_final_model(folder.model, settings, self._backend, self._name, chosen, scores)
        if self._evaluator:
            self._world.on_main(lambda: folder.record(judged=False))
        return scores, chosen.stage

    def _load_best(self) -> TrainState:
        """Puts the best weights into the model, and returns the state that went with them."""
        best = self._state.best
        if best is None or best.step == self._state.step:
            return self._state
        with self._saving_on_failure():
            path = self._world.on_main(lambda: require_best(self._folder.checkpoints, best.step))
        self._latest.clear()
        self._backend.load(read_tensors(path, "model"), partial=self._backend.spec.base is not None)
        say(f"The final model has the weights of step {best.step}, the best by {self._settings.checkpoint.best}.")
        return self._world.on_main(lambda: saved_state(path))

    def _saving_on_failure(self) -> AbstractContextManager[None]:
        """Saves the step if the block, which changes no weight, fails on any rank, whatever `checkpoint.keep` says."""

        def rescue(error: Exception) -> None:
            if interrupted := isinstance(error, Interrupted):
                self._announce_preemption()
            self._checkpointer.save()
            if not interrupted:
                say(f"The training is saved, and the same command goes on from step {self._state.step}.")

        return self._backend.on_failure(rescue)

    def _announce_preemption(self) -> None:
        """Tells the trackers, if that is why the run stops. It comes before the save, which a kill may cut short."""
        if self._world.any(self._stopper.preempted()):
            self._recorder.callbacks.preempted()

    def _say_how_it_ended(self, status: str) -> None:
        if status == "finished":
            say(f"Finished. The model is in {self._folder.model}", style="bold")
            if self._world.is_main and self._folder.checkpoint_to_extend() and not self._settings.demo:
                self._say_how_to_extend()
        elif status == "stopped" and not self._stopper.is_final:
            saved = max(self._folder.checkpoints.steps(), default=0)
            command = "Without train.stop_after, the same command" if self._is_past_stop else "The same command"
            asked = ", as a callback asked" if self._recorder.callbacks.should_stop else ""
            say(f"Stopped at step {self._state.step}{asked}. {command} goes on from step {saved}.", style="bold")

    def _say_how_to_extend(self) -> None:
        [length] = [f"{key}={2 * value}" for key in LENGTH_KEYS if (value := attrgetter(key)(self._settings))]
        words = [f"recipe={self._folder.config}", f"resume={self._folder.path}", length, f"name={self._name}-longer"]
        say(
            f"A longer run can go on from step {self._state.extends_from:,}, before the cool-down:\n"
            f"  accelerate launch -m accel_train {shlex.join(words)}"
        )

    def _choose_kernels(self, hardware: Hardware) -> None:
        """Keeps those that a resumed run began with, unless its precision has changed."""
        state = self._state
        if state.precision not in (None, hardware.precision):
            warn(f"The run began in {state.precision}, and goes on in {hardware.precision}.")
        if state.precision != hardware.precision:
            state.precision = hardware.precision
            state.onednn = self._world.on_main(lambda: hardware.prefers_onednn(self._settings.data.cache))
        hardware.choose_kernels(onednn=state.onednn)

    def _best_metric(self, *, needed: bool) -> str | None:
        given, validation = self._settings.checkpoint.best, self._plan.stages[0].validation
        if given is None:
            return None
        if self._evaluator is None or validation is None:
            if needed or self._settings.train.early_stopping is not None:
                raise UserError(f"checkpoint.best={given} needs validation, and there is none. Give data.validation.")
            say(f"With no validation, checkpoint.best={given} lapses: the final model is the last one.")
            return None
        metric = f"eval/{given.removeprefix('eval/')}"
        if metric not in self._evaluator.metric_names(validation):
            known = set(self._evaluator.metric_names(validation))
            raise UserError(f"checkpoint.best={given} is not one of this run's metrics. {suggest(metric, known)}")
        return metric

    @property
    def _is_past_stop(self) -> bool:
        return self._state.step >= (self._settings.train.stop_after or math.inf)

    @property
    def _ends_early(self) -> bool:
        """Tells whether `train.early_stopping` has cut the run short."""
        patience = self._settings.train.early_stopping or math.inf
        return self._state.unimproved >= patience and self._state.step < self._plan.sampler.total_steps

    @property
    def _has_trained(self) -> bool:
        """Tells whether only finishing is left."""
        is_over = self._state.step == self._plan.sampler.total_steps or self._ends_early
        return is_over and not self._state.unvalidated


def _has_lost_files(folder: RunFolder, settings: Settings) -> bool:
    return any(map(find_model_damage, folder.results(has_adapter=bool(settings.model.lora.rank))))


def _plan_run(settings: Settings, corpus: Corpus, world: World, start: StartingPoint) -> Plan:
    """Makes the plan, and notes in the state what of it a resumed run has to keep."""
    if settings.model.trust_remote_code:
        init_hf_modules()  # where the other ranks find the classes of what they are sent
    plan, state = make_plan(settings, corpus, world, start.checkpoint), start.state
    total = plan.sampler.total_steps
    if start.branches and state.step >= total:
        raise UserError(f"{start.checkpoint} has done {state.step:,} steps already. Raise {' or '.join(LENGTH_KEYS)}.")
    dropping = [key for key, rate in vars(plan.spec.config).items() if "layerdrop" in key and rate]
    if dropping and world.size > 1:
        remedy = " ".join(f"model.config.{key}=0" for key in dropping)
        raise UserError(f"With LayerDrop each process would skip other layers, and they would hang. Add {remedy}.")
    state.warmup_horizon, state.router_loss = min(state.warmup_horizon or total, total), plan.router_loss
    _note_cooldown(start, plan)
    return plan


def _note_cooldown(start: StartingPoint, plan: Plan) -> None:
    """Notes in the state where the cool-down begins, and from where a longer run can go on."""
    state, schedule, total = start.state, plan.settings.schedule, plan.sampler.total_steps
    assert isinstance(schedule, Schedule)
    cooling = schedule.with_warmup_horizon(state.warmup_horizon or total).cooldown_steps(total)
    after = total - cooling if cooling > 0 else None
    if start.branches:
        _warn_of_cooldown(start, after)
    # A longer run has a longer first stage too, so the two part before that stage's last step.
    state.cooldown_after, state.extends_from = after, min(after or 0, max(0, plan.sampler.stage_ends[0] - 1)) or None


def _warn_of_cooldown(start: StartingPoint, own: int | None) -> None:
    """Warns if a branch will differ from an unbroken run, because of its parent's cool-down or its own."""
    step, parents = start.state.step, start.state.cooldown_after
    if parents is not None and step > parents:
        warn(
            f"{start.checkpoint} has already cooled, from step {parents + 1:,} on, so this run will differ from one "
            "that had been this long from the start. To get that one, give the run's folder as resume."
        )
    elif own is not None and step > own:
        warn(
            f"This run's cool-down begins at step {own + 1:,}, and {start.checkpoint} is past that, so the rate drops "
            "at once. Make the run longer, or its cool-down shorter."
        )


def _note_score(state: TrainState, metric: str, score: float) -> None:
    sign = sign_of(metric)
    if math.isfinite(score) and (state.best is None or sign * score > sign * state.best.value):
        state.best, state.unimproved = Best(step=state.step, value=score), 0
    else:
        state.unimproved += 1
