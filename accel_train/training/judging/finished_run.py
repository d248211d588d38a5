"""Judges the model of a run that has finished, and keeps the verdict in its folder."""

from collections.abc import Mapping

from accel_train.console import say
from accel_train.files import write_json
from accel_train.metrics.priors import Prior
from accel_train.plan.plan import Plan, PreparedStage
from accel_train.runs.folder import RunFolder
from accel_train.runs.scorecard import Scorecard, as_json
from accel_train.tracking.scores import say_scores
from accel_train.training.evaluation import Evaluation, Evaluator, Interrupted
from accel_train.training.judging.baselines import find_prior, write_prior
from accel_train.training.judging.judge import attempted, judge


def judge_run(
    evaluator: Evaluator, plan: Plan, stage: PreparedStage, done: Mapping[str, Evaluation], folder: RunFolder
) -> None:
    """The backend holds the final weights, which are from `stage`, and loses them. `done` has their evaluations."""

    def keep_prior() -> Prior | None:
        if prior := find_prior(stage.train):
            write_prior(folder.prior, prior)
        return prior

    def keep(cards: list[Scorecard]) -> None:
        for card in cards:
            say_scores(card)
        write_json(folder.scores, as_json(cards))
        unbeaten = (each.baseline for card in cards for each in card.no_better_than)
        folder.record(no_better_than=list(dict.fromkeys(unbeaten)))

    def evaluations() -> list[Evaluation]:
        datasets = (each for each in (stage.validation, plan.test) if each)
        return [done.get(each.split) or evaluator.evaluate(each) for each in datasets]

    world = evaluator.backend.world
    try:
        if scored := attempted(evaluator.backend, "The intervals and baselines", evaluations):
            prior = world.on_main(lambda: attempted(None, "The frequencies of the targets", keep_prior))
            cards = judge(evaluator, scored, plan.corpus, prior, folder, with_worst=True)
            world.on_main(lambda: attempted(None, f"The baselines in {folder.path}", lambda: keep(cards)))
        world.on_main(lambda: attempted(None, f"The baselines in {folder.path}", lambda: folder.record(judged=True)))
    except Interrupted:
        again = "run the same command" if evaluator.settings.checkpoint.keep != 0 else "use `accel-train eval`"
        say(f"The baselines are left out. To score them, {again}.")
