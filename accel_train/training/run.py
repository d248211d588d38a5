"""Finds the run that a command means, takes its folder, and trains it if anything is left to do."""

import shlex
from contextlib import ExitStack
from dataclasses import replace

from accel_train.config.identity import Identity, differences
from accel_train.config.resolving import RunRequest
from accel_train.console import say
from accel_train.data.corpus import Corpus, find_corpus
from accel_train.distributed.hardware import tune_process
from accel_train.distributed.parallelize import launched_backend
from accel_train.distributed.world import World
from accel_train.errors import UserError
from accel_train.runs.checkpoints import require_best
from accel_train.runs.folder import RunFolder
from accel_train.runs.integrity import find_model_damage, manual_edit_hint
from accel_train.runs.naming import base_digests, folder_of, identity_of, name_of_run
from accel_train.runs.resume import StartingPoint, began_in_0_1, began_unstratified, resumed_lr
from accel_train.tracking.callbacks import check_callbacks
from accel_train.tracking.wandb import ensure_uploaded
from accel_train.training.recorder import note
from accel_train.training.stopping import Stopper
from accel_train.training.trainer import Trainer


def train(request: RunRequest, corpus: Corpus, stopper: Stopper) -> RunFolder:
    """Returns the run's folder once it has finished or stopped. All ranks call it together."""
    with World() as world, ExitStack() as claims:
        if world.on_main(lambda: began_unstratified(request, corpus)):
            request = replace(request, settings=request.settings.replacing(data={"stratify": False}))
            corpus = find_corpus(request.settings)
        if (rate := world.on_main(lambda: resumed_lr(request, corpus))) is not None:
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
        world.on_main(lambda: claims.enter_context(folder.locked()))
        newest = world.gather(max(folder.checkpoints.steps(), default=0))
        if max(newest) > newest[0] and settings.resume != "restart":
            raise UserError(
                f"The node of rank {newest.index(max(newest))} has {path} up to step {max(newest)}, and node 0, which "
                "alone reads checkpoints, has not. Give that node --machine_rank 0, or copy the folder to node 0."
            )
        if world.on_main(lambda: _has_work(request, identity, folder)):
            start = world.on_main(lambda: StartingPoint.find(settings, identity, folder))
            Trainer(request, corpus, world, start, name, folder, stopper).run()
        if world.is_main:
            ensure_uploaded(settings, folder)
        return folder


def _has_work(request: RunRequest, identity: Identity, folder: RunFolder) -> bool:
    if request.settings.resume == "restart":
        return True
    folder.check_belongs_to(identity, request.settings.branches_from)
    if folder.metadata().get("status") != "finished" or _has_lost_its_model(request, folder):
        return True
    if folder.awaits_verdict() and folder.checkpoints.steps():
        say("This run has finished, and only its baselines are left to score.")
        return True
    say(f"This run has already finished; its model is in {folder.model}. To redo it, add resume=restart.")
    note(folder, request)
    if "notes" in request.typed:
        say("Its notes are now those of this command.")
    if "data.test" in request.typed:
        say(f"To score it on another test set: accel-train eval {shlex.quote(str(folder.path))} data.test=FILE")
    return False


def _has_lost_its_model(request: RunRequest, folder: RunFolder) -> bool:
    """A finished run that has lost it resumes at its last checkpoint, where only finishing is left."""
    for path in folder.results(has_adapter=bool(request.settings.model.lora.rank)):
        if fault := find_model_damage(path):
            say(
                f"This run has finished, but {path} has to be written again: {fault}. {manual_edit_hint(path)}".rstrip()
            )
            if (best := folder.metadata().get("best")) and folder.checkpoints.steps():
                require_best(folder.checkpoints, best["step"])
            return True
    return False
