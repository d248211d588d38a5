"""A training run from start to end: sets it up, resumes it if it has begun, runs the loop, and exports the model."""

import math
import shlex
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
from transformers.dynamic_module_utils import init_hf_modules

from accel_train import __version__
from accel_train.config.identity import Identity, as_recipe, differences
from accel_train.config.resolving import Request
from accel_train.console import say, warn
from accel_train.data.corpus import Corpus
from accel_train.errors import RunError, UserError, suggest
from accel_train.files import write_text
from accel_train.kernels.products import use_onednn
from accel_train.tracking.progress import ProgressDisplay, describe_metrics
from accel_train.training.backends.base import MicroBatch
from accel_train.training.backends.choosing import launched_backend
from accel_train.training.blueprint import Blueprint
from accel_train.training.callbacks import Logger, Run, Saver, Validator
from accel_train.training.checkpoints import damage, saved_state
from accel_train.training.cluster import Cluster
from accel_train.training.curriculum import Curriculum, Material
from accel_train.training.engine import Engine
from accel_train.training.evaluation import Evaluator, Interrupted
from accel_train.training.hardware import Hardware, tune_process
from accel_train.training.loop import Loop
from accel_train.training.meter import Diverged, Meter
from accel_train.training.naming import identity_of, name_and_folder
from accel_train.training.plan import describe_plan
from accel_train.training.run_folder import RunFolder
from accel_train.training.saving import export_model, read_tensors
from accel_train.training.starting import Start
from accel_train.training.state import State
from accel_train.training.stopping import Stopper


def train(request: Request, corpus: Corpus, stopper: Stopper) -> RunFolder:
    with Cluster() as cluster, ExitStack() as claims:
        cluster.on_main(lambda: launched_backend().check(request.settings))
        tune_process(cluster.device)
        identity, *others = cluster.gather(identity_of(request.settings, corpus))
        if changed := [each for other in others for each in differences(identity, other)]:
            raise UserError(f"The nodes disagree: on one, {changed[0]}. Give each the same command and the same data.")
        name, path = name_and_folder(request, identity)
        trainer = _Trainer(request, corpus, cluster, identity, name, RunFolder(path))
        cluster.on_main(lambda: claims.enter_context(trainer.folder.claimed()))
        if cluster.on_main(trainer.has_work):
            trainer.train(stopper)
        return trainer.folder


@dataclass(frozen=True)
class _Trainer:
    request: Request
    corpus: Corpus
    cluster: Cluster
    identity: Identity
    name: str
    folder: RunFolder

    def has_work(self) -> bool:
        if self._restarts:
            return True
        self.folder.check_belongs_to(self.identity, self.request.settings.branches_from)
        finished = self.folder.facts().get("status") == "finished"
        if finished:
            say(f"This run has already finished; its model is in {self.folder.model}. To redo it, add resume=restart.")
        if finished and "data.test" in self.request.typed:
            say(f"To score it on data.test: accel-train eval {shlex.quote(str(self.folder.path))} data.test=FILE")
        return not finished

    def train(self, stopper: Stopper) -> None:
        run = self._set_up(self.cluster.on_main(lambda: Start.find(self.request.settings, self.identity, self.folder)))
        last, total = run.curriculum.phases[run.curriculum.last], run.curriculum.order.total_steps
        scored = last.validation or run.curriculum.test
        evaluator = Evaluator(run.engine, scored.task, stopper.signalled) if scored else None
        best_by = self._best_metric(evaluator, run)
        loop = Loop(run.engine, run.curriculum, run.state, run.meter)

        # Nothing is written until here, so that a refused run leaves the folder as it was.
        with stopper.listening():
            self.cluster.on_main(lambda: self._begin(run))
            try:
                _run_loop(loop, run, Validator(run, evaluator, best_by) if evaluator else None, stopper)
                status = "stopped"
                if run.state.step == total and not run.state.unvalidated:
                    with suppress(Interrupted):
                        self._finish(run, evaluator)
                        status = "finished"
            except BaseException as error:
                self._end(run, "stopped" if isinstance(error, KeyboardInterrupt) else "failed")
                raise
            self._end(run, status)

    @property
    def _restarts(self) -> bool:
        return self.request.settings.resume == "restart"

    def _set_up(self, start: Start) -> Run:
        """The first rank alone reads the model and the checkpoint, so nodes need share no disk."""
        settings, cluster, state, checkpoint = self.request.settings, self.cluster, start.state, start.checkpoint
        if settings.model.trust_remote_code:
            init_hf_modules()  # where the other ranks find the classes of what they are sent
        blueprint = cluster.on_main(
            lambda: Blueprint.saved(settings, checkpoint) if checkpoint else Blueprint.new(settings, self.corpus)
        )
        curriculum = Curriculum(blueprint, self.corpus)
        is_new_branch = checkpoint is not None and checkpoint.parent != self.folder.checkpoints.folder
        if is_new_branch and state.step >= curriculum.order.total_steps:
            raise UserError(f"{checkpoint} has done {state.step:,} steps already. Raise train.steps or train.epochs.")
        hardware = Hardware.choose(cluster.device, settings, blueprint.config)
        say(f"Run {self.name}, in {self.folder.path}", style="bold")
        processes = f"{cluster.size} processes, each on " if cluster.size > 1 else ""
        say(f"  device      {processes}{hardware.describe()}, in {hardware.precision}")
        describe_plan(self.request, blueprint, self.corpus, curriculum)

        if state.precision not in (None, hardware.precision):
            warn(f"The run began in {state.precision}, and goes on in {hardware.precision}.")
        if state.precision != hardware.precision:
            state.precision, state.onednn = hardware.precision, cluster.on_main(hardware.prefers_onednn)
        use_onednn(state.onednn)
        engine = Engine(blueprint, hardware, cluster, launched_backend())
        if checkpoint:
            if state.step > state.skipped_steps:
                _restore_optimizer(engine, curriculum.phases[0].train, checkpoint)
            say(f"Resuming from {checkpoint}.")
        return Run(self.folder, engine, curriculum, state, Meter(state, cluster))

    def _best_metric(self, evaluator: Evaluator | None, run: Run) -> str | None:
        given, validation = run.settings.checkpoint.best, run.curriculum.phases[0].validation
        if given is None:
            return None
        if evaluator is None or validation is None:
            if "checkpoint.best" in self.request.typed:
                raise UserError(f"checkpoint.best={given} needs validation, and there is none. Give data.validation.")
            say(f"With no validation, checkpoint.best={given} lapses: the final model is the last one.")
            return None
        metric, known = f"eval/{given.removeprefix('eval/')}", evaluator.metric_names(validation)
        if metric not in known:
            raise UserError(f"checkpoint.best={given} is not one of this run's metrics. {suggest(metric, known)}")
        return metric

    def _begin(self, run: Run) -> None:
        if self._restarts:
            self.folder.move_aside()
        parent = {"branched_from": str(run.settings.branches_from)} if run.settings.branches_from else {}
        libraries = {name: version(name) for name in ("torch", "transformers", "accelerate", "tokenizers")}
        self.folder.record(
            name=self.name,
            status="running",
            step=run.state.step,
            total_steps=run.curriculum.order.total_steps,
            best=run.state.best and run.state.best.model_dump(),
            world_size=self.cluster.size,
            backend=run.engine.backend.name,
            precision=run.engine.hardware.precision,
            fast_path=not run.engine.network.pads,
            train_records=self.corpus.count("train"),
            validation_records=self.corpus.count("validation"),
            skipped_records=self.corpus.survey("train").skipped + self.corpus.survey("validation").skipped,
            versions={"accel-train": __version__, **libraries},
            identity=self.identity,
            **parent,
        )
        write_text(self.folder.config, as_recipe(run.settings))
        self.folder.rewind(run.state.step, unvalidated=run.state.unvalidated)

    def _finish(self, run: Run, evaluator: Evaluator | None) -> None:
        step, state = run.state.best.step if run.state.best else run.state.step, run.state
        if step != run.state.step:
            best = self.folder.checkpoints.path(step)
            if fault := self.cluster.on_main(lambda: damage(best)):
                raise RunError(f"The best checkpoint, {best}, is damaged: {fault}. The last one is whole.")
            run.engine.backend.set_weights(self.cluster.spread(lambda: read_tensors(best, "model")))
            state = self.cluster.on_main(lambda: State(**saved_state(best)))
            say(f"The final model has the weights of step {step}, the best by {run.settings.checkpoint.best}.")
        rows = [row for row in self.folder.metrics.rows() if row["step"] == step]
        scores = {key: value for row in rows for key, value in row.items() if key.startswith("eval/")}
        if evaluator and run.curriculum.test:
            tested = evaluator.evaluate(run.curriculum.test).metrics
            say(f"test: {describe_metrics(tested)}")
            scores |= tested
            if run.writes:
                self.folder.metrics.append(run.state.step, tested)
        export_model(self.folder.model, run.engine, self.name, state, scores)
        if run.writes and run.settings.checkpoint.keep == 0 and run.state.best:
            self.folder.checkpoints.discard(step)

    def _end(self, run: Run, status: str) -> None:
        if not run.writes:
            return
        self.folder.record(status=status, step=run.state.step)
        if status == "finished":
            say(f"Finished. The model is in {self.folder.model}", style="bold")
        elif status == "stopped":
            saved = max(self.folder.checkpoints.steps(), default=0)
            how = (
                "Without train.stop_after, the"
                if run.state.step >= (run.settings.train.stop_after or math.inf)
                else "The"
            )
            say(f"Stopped at step {run.state.step}. {how} same command goes on from step {saved}.", style="bold")


def _run_loop(loop: Loop, run: Run, validator: Validator | None, stopper: Stopper) -> None:
    total = run.curriculum.order.total_steps
    if validator and run.state.unvalidated:
        validator.catch_up()
    if run.state.unvalidated or run.state.step >= (run.settings.train.stop_after or total):
        return
    saver = Saver(run, stopper)
    with ProgressDisplay(run.state.step, total) as display:
        try:
            loop.run([Logger(run, display), *([validator] if validator else []), saver])
        except Diverged:
            saver.complete(wait=True)  # one that is still being written dates from before
            raise


def _restore_optimizer(engine: Engine, material: Material, checkpoint: Path) -> None:
    """A step that changes nothing makes each backend lay out its state, which is then overwritten."""
    idle = engine.network.load(material.collate(np.zeros(1, np.int64), 0).weightless(), engine.hardware.device)
    engine.backend.step(material.task, [MicroBatch(idle, last=True)], total_weight=1, rate=0, loss_scale=None)
    engine.backend.set_optimizer_state(engine.cluster.spread(lambda: read_tensors(checkpoint, "optimizer")))
