"""A training run from start to end."""

import shlex
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from transformers.dynamic_module_utils import init_hf_modules

from accel_train.config.identity import Identity, differences
from accel_train.config.resolving import Request
from accel_train.console import say, warn
from accel_train.data.corpus import Corpus
from accel_train.distributed.backend import MicroBatch, launched_backend
from accel_train.distributed.hardware import Hardware, tune_process
from accel_train.distributed.world import World
from accel_train.errors import UserError, suggest
from accel_train.plan.dataset import Dataset
from accel_train.plan.model import Blueprint
from accel_train.plan.plan import Plan
from accel_train.plan.summary import describe_plan
from accel_train.runs.checkpoints import require_best
from accel_train.runs.folder import RunFolder
from accel_train.runs.integrity import if_deliberate, model_damage
from accel_train.runs.naming import base_digests, folder_of, identity_of, name_of_run
from accel_train.runs.resume import Start, began_in_0_1, begun_rate
from accel_train.tracking.callbacks import check_callbacks
from accel_train.tracking.progress import ProgressDisplay
from accel_train.tracking.wandb import ensure_uploaded
from accel_train.training.checkpointing import read_tensors
from accel_train.training.engine import Engine, out_of_memory
from accel_train.training.evaluation import Evaluator, Interrupted
from accel_train.training.finishing import finish
from accel_train.training.hooks import Logger, Saver, Validator
from accel_train.training.loop import Loop
from accel_train.training.meter import Diverged, Meter
from accel_train.training.run import ActiveRun
from accel_train.training.stopping import Stopper


def train(request: Request, corpus: Corpus, stopper: Stopper) -> RunFolder:
    with World() as world, ExitStack() as claims:
        if (rate := world.on_main(lambda: begun_rate(request, corpus))) is not None:
            request = replace(request, settings=request.settings.replacing(optimizer={"lr": rate}))
        settings = request.settings
        world.on_main(lambda: launched_backend().check(settings))
        world.on_main(lambda: check_callbacks(settings))
        tune_process(world.device)
        if world.on_main(lambda: began_in_0_1(request, corpus)):
            corpus = corpus.as_in_0_1
        identity, *others = world.gather(identity_of(settings, corpus))
        if changed := [each for other in others for each in differences(identity, other)]:
            raise UserError(f"The nodes disagree: on one, {changed[0]}. Give each the same command and the same data.")
        identity |= world.on_main(lambda: base_digests(settings))
        name = world.on_main(lambda: name_of_run(request, identity))
        folder = RunFolder(path := folder_of(settings, name))
        world.on_main(lambda: claims.enter_context(folder.claimed()))
        newest = world.gather(max(folder.checkpoints.steps(), default=0))
        if max(newest) > newest[0] and settings.resume != "restart":
            raise UserError(
                f"The node of rank {newest.index(max(newest))} has {path} up to step {max(newest)}, and node 0, which "
                "alone reads checkpoints, has not. Give that node --machine_rank 0, or copy the folder to node 0."
            )
        if world.on_main(lambda: _has_work(request, identity, folder)):
            start = world.on_main(lambda: Start.find(settings, identity, folder))
            _train_to_end(_set_up(request, corpus, world, start, name, folder), request, corpus, stopper)
        if world.is_main:
            ensure_uploaded(settings, folder)
        return folder


def _has_work(request: Request, identity: Identity, folder: RunFolder) -> bool:
    if request.settings.resume == "restart":
        return True
    folder.check_belongs_to(identity, request.settings.branches_from)
    if folder.facts().get("status") != "finished" or _has_lost_its_model(request, folder):
        return True
    say(f"This run has already finished; its model is in {folder.model}. To redo it, add resume=restart.")
    if "data.test" in request.typed:
        say(f"To score it on another test set: accel-train eval {shlex.quote(str(folder.path))} data.test=FILE")
    return False


def _has_lost_its_model(request: Request, folder: RunFolder) -> bool:
    """A finished run that has lost it resumes at its last checkpoint, where only finishing is left."""
    for path in [folder.model, *([folder.adapter] if request.settings.model.lora.rank else [])]:
        if fault := model_damage(path):
            say(f"This run has finished, but {path} has to be written again: {fault}. {if_deliberate(path)}".rstrip())
            if (best := folder.facts().get("best")) and folder.checkpoints.steps():
                require_best(folder.checkpoints, best["step"])
            return True
    return False


def _set_up(request: Request, corpus: Corpus, world: World, start: Start, name: str, folder: RunFolder) -> ActiveRun:
    """The first rank alone reads the model and the checkpoint, so nodes need share no disk."""
    settings, state, checkpoint = request.settings, start.state, start.checkpoint
    if settings.model.trust_remote_code:
        init_hf_modules()  # where the other ranks find the classes of what they are sent
    blueprint = world.on_main(
        lambda: Blueprint.saved(settings, checkpoint) if checkpoint else Blueprint.new(settings, corpus)
    )
    plan = Plan(blueprint, corpus)
    if start.branches and state.step >= plan.sampler.total_steps:
        raise UserError(f"{checkpoint} has done {state.step:,} steps already. Raise train.steps or train.epochs.")
    state.warmup_horizon = min(state.warmup_horizon or plan.sampler.total_steps, plan.sampler.total_steps)
    _refuse_layer_drop(blueprint, world)
    precision = world.on_main(lambda: Hardware.choose(world.device, settings, blueprint.config).precision)
    hardware = Hardware(world.device, precision)
    say(f"Run {name}, in {folder.path}", style="bold")
    processes = f"{world.size} processes, each on " if world.size > 1 else ""
    say(f"  device      {processes}{hardware.describe()}, in {hardware.precision}")
    describe_plan(request, blueprint, corpus, plan)

    if state.precision not in (None, hardware.precision):
        warn(f"The run began in {state.precision}, and goes on in {hardware.precision}.")
    if state.precision != hardware.precision:
        state.precision = hardware.precision
        state.onednn = world.on_main(lambda: hardware.prefers_onednn(settings.data.cache))
    hardware.choose_kernels(onednn=state.onednn)
    engine = Engine(blueprint, hardware, world, launched_backend())
    if checkpoint:
        if state.step > state.skipped_steps:
            _restore_optimizer(engine, plan.stages[0].train, checkpoint)
        say(f"Resuming from {checkpoint}.")
    return ActiveRun(name, folder, engine, plan, state, Meter(state, world))


def _refuse_layer_drop(blueprint: Blueprint, world: World) -> None:
    dropping = [key for key, rate in vars(blueprint.config).items() if "layerdrop" in key and rate]
    if dropping and world.size > 1:
        remedy = " ".join(f"model.config.{key}=0" for key in dropping)
        raise UserError(f"With LayerDrop each process would skip other layers, and they would hang. Add {remedy}.")


def _restore_optimizer(engine: Engine, dataset: Dataset, checkpoint: Path) -> None:
    """A step that changes nothing makes each backend lay out its state, which is then overwritten."""
    idle = engine.network.load(dataset.collate(np.zeros(1, np.int64), 0).weightless(), engine.hardware.device)
    with out_of_memory(1):
        engine.backend.step(dataset.task, [MicroBatch(idle, last=True)], total_weight=1, rate=0, loss_scale=None)
    engine.backend.set_optimizer_state(engine.world.spread(lambda: read_tensors(checkpoint, "optimizer")))


def _train_to_end(run: ActiveRun, request: Request, corpus: Corpus, stopper: Stopper) -> None:
    scored = run.plan.stages[0].validation or run.plan.test
    if run.settings.eval.metrics and not scored:
        raise UserError("eval.metrics has nothing to score. Give data.validation or data.test.")
    evaluator = Evaluator(run.engine, scored.task, stopper.signalled) if scored else None
    needed = "checkpoint.best" in request.typed or run.settings.train.early_stopping is not None
    best_by = _best_metric(run, evaluator, needed=needed)
    loop = Loop(run.engine, run.plan, run.state, run.meter)
    saver = Saver(run, stopper)
    validator = Validator(run, evaluator, best_by, saver) if evaluator else None

    # The run's own files are first written here, so that a refused run leaves them as they were.
    with stopper.listening():
        run.engine.world.on_main(lambda: run.record_start(corpus))
        status, scores = "stopped", dict[str, float]()
        try:
            _take_steps(loop, run, validator, saver)
            if run.has_trained:
                with suppress(Interrupted):
                    status, scores = "finished", finish(run, evaluator, saver)
            if status == "stopped":
                saver.announce_preemption()
        except Exception:
            status = "failed"
            raise
        finally:
            run.record_end(status, scores)


def _take_steps(loop: Loop, run: ActiveRun, validator: Validator | None, saver: Saver) -> None:
    if validator and run.state.unvalidated:
        validator.catch_up()
        saver.save()
    if run.state.unvalidated or run.is_past_stop or run.has_trained:
        return
    with ProgressDisplay(run.state.step, run.total_steps) as display:
        try:
            loop.run([Logger(run, display), *([validator] if validator else []), saver])
        except Diverged:
            saver.complete(wait=True)  # one that is still being written dates from before
            raise


def _best_metric(run: ActiveRun, evaluator: Evaluator | None, *, needed: bool) -> str | None:
    given, validation = run.settings.checkpoint.best, run.plan.stages[0].validation
    if given is None:
        return None
    if evaluator is None or validation is None:
        if needed:
            raise UserError(f"checkpoint.best={given} needs validation, and there is none. Give data.validation.")
        say(f"With no validation, checkpoint.best={given} lapses: the final model is the last one.")
        return None
    metric = f"eval/{given.removeprefix('eval/')}"
    if metric not in evaluator.metric_names(validation):
        known = set(evaluator.metric_names(validation))
        raise UserError(f"checkpoint.best={given} is not one of this run's metrics. {suggest(metric, known)}")
    return metric
