"""After the last step: takes the best weights, scores the test set, and writes the model."""

from contextlib import nullcontext

from accel_train.console import say
from accel_train.errors import RunError
from accel_train.runs.checkpoints import TrainState, require_best, saved_state
from accel_train.tracking.progress import describe_metrics
from accel_train.training.checkpointing import read_tensors
from accel_train.training.evaluation import Evaluator
from accel_train.training.hooks import Saver
from accel_train.training.run import ActiveRun
from accel_train.training.saving import write_adapter, write_model


def finish(run: ActiveRun, evaluator: Evaluator | None, saver: Saver) -> dict[str, float]:
    """Returns the final model's scores."""
    if (skipped := run.state.skipped_steps) == run.state.step:
        raise RunError("Every step overflowed fp16, and was skipped. Add train.precision=bf16 or fp32.")
    if skipped:
        say(f"{skipped:,} of the {run.state.step:,} steps overflowed fp16, and were skipped.")
    if run.ends_early:
        say(
            f"Finishing early, at step {run.state.step:,} of {run.total_steps:,}: {run.settings.checkpoint.best} "
            f"has not improved, with train.early_stopping={run.settings.train.early_stopping}."
        )
    chosen = _take_best(run, saver)
    with saver.saving_on_failure() if chosen is run.state else nullcontext():  # the best weights have a checkpoint
        return _test_and_write(run, evaluator, chosen)


def _test_and_write(run: ActiveRun, evaluator: Evaluator | None, chosen: TrainState) -> dict[str, float]:
    scores = run.folder.scores_at(chosen.step) if run.writes else {}
    if evaluator and run.plan.test:
        tested = evaluator.evaluate(run.plan.test).metrics
        say(f"test: {describe_metrics(tested)}")
        scores |= tested
        run.record_metrics(tested)
    write_adapter(run.folder.adapter, run.engine)  # first, since merging fails if the base has gone
    write_model(run.folder.model, run.engine, run.name, chosen, scores)
    return scores


def _take_best(run: ActiveRun, saver: Saver) -> TrainState:
    """Puts the best weights into the model, and returns the state that went with them."""
    best, world = run.state.best, run.engine.world
    if best is None or best.step == run.state.step:
        return run.state
    with saver.saving_on_failure():
        path = world.on_main(lambda: require_best(run.folder.checkpoints, best.step))
    run.engine.set_weights(world.spread(lambda: read_tensors(path, "model")))
    say(f"The final model has the weights of step {best.step}, the best by {run.settings.checkpoint.best}.")
    return world.on_main(lambda: saved_state(path))
