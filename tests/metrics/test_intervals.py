from statistics import NormalDist

import numpy as np
import pytest

from accel_train.data.ragged import Ragged
from accel_train.metrics.classes import limited_by_rare_classes, macro_auc
from accel_train.metrics.intervals import GROUPS, Estimate, batch_means, jackknife
from accel_train.metrics.priors import Prior, tf_idf
from accel_train.metrics.ranking import precision_recall


def mean(rows):
    return {"mean": float(np.mean(rows))}


def correlation(rows):
    return {"mean": float(np.corrcoef(np.array(rows).T)[0, 1])}


@pytest.mark.quick
@pytest.mark.parametrize("method", [jackknife, batch_means])
def test_a_mean_gets_students_interval(method):
    values = [2.0, 4, 4, 5, 7, 9, 11]  # whose standard error is 1.1952, with a t of 2.4469
    assert method(mean, values, range(7))["mean"].interval() == pytest.approx((3.0754, 8.9246), abs=5e-3)


@pytest.mark.parametrize(("score", "truth"), [(mean, 0), (correlation, 0.6)])
def test_nineteen_intervals_of_twenty_hold_the_truth(score, truth):
    samples = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], (300, 90))
    intervals = [jackknife(score, each.tolist(), np.arange(90) % GROUPS)["mean"].interval() for each in samples]
    assert 0.92 < np.mean([low < truth < high for low, high in intervals]) < 0.98


def test_a_perfect_share_of_few_rows_is_not_taken_for_certain():
    estimate = jackknife(mean, [1] * 8, range(8))["mean"]
    assert estimate.bounded_interval("accuracy", 8) == pytest.approx((8 / (8 + 2.365**2), 1))


def test_one_group_gives_no_interval():
    assert np.isnan(jackknife(mean, [1, 0], [0, 0])["mean"].bounded_interval("accuracy", 2)).all()


def test_a_score_that_hangs_on_one_row_has_no_interval():
    def of_positives(rows):
        return mean(found) if (found := [each for each in rows if each]) else {}

    assert np.isnan(jackknife(of_positives, [0.7] + [0] * 59, np.arange(60) % GROUPS)["mean"].interval()).all()


def test_a_perfect_share_of_some_rows_counts_only_those():
    def of_calls(rows):
        return {"call_accuracy": 1.0 if any(rows) else np.nan}

    estimate = batch_means(of_calls, [1] * 10 + [0] * 190, np.arange(200) % GROUPS)["call_accuracy"]
    assert estimate.bounded_interval("call_accuracy", 200)[0] == pytest.approx(10 / (10 + 2.262**2), abs=1e-3)


def test_a_sample_of_the_rows_gives_the_width_of_all():
    rows = np.random.default_rng(0).normal(size=9000).tolist()
    low, high = jackknife(mean, rows, np.arange(9000) % GROUPS, most=900)["mean"].interval()
    assert ((low + high) / 2, (high - low) / 2) == (pytest.approx(np.mean(rows)), pytest.approx(0.0215, rel=0.3))


def test_pairs_show_a_difference_that_the_two_intervals_hide():
    hardness = np.random.default_rng(0).normal(size=20)
    one, other = (jackknife(mean, each, range(20))["mean"] for each in (hardness + 0.01, hardness))
    assert one.minus(other).interval() == pytest.approx((0.01, 0.01))
    assert one.minus(Estimate.exact(0.5)).interval() == pytest.approx(np.subtract(one.interval(), 0.5))


def test_tied_scores_make_one_point_of_the_curve():
    points = precision_recall(np.array([0.9, 0.6, 0.6, 0.2]), np.array([True, True, False, False]))
    assert points == pytest.approx(np.array([[0.75, 1, 0.5], [0.4, 2 / 3, 1], [0.1, 0.5, 1]]))


def test_unseen_targets_take_little_from_the_seen():
    chances = np.exp(Prior.of_frequencies("", np.array([0] * 3 + [1] * 5), 50_000).logits)
    assert (chances / chances.sum())[:2] == pytest.approx([0.3, 0.5])


def test_a_rare_word_makes_texts_closer_than_a_common_one():
    vectors = tf_idf(Ragged.of([[1, 2], [1, 3], [4, 2], [1, 5], []]))
    assert vectors[0] @ vectors[2] > vectors[0] @ vectors[1] > vectors[1] @ vectors[2] == 0


def drawn_auc(random, positives, truth):
    """The estimate from 60 records whose scores have this AUC in the long run."""
    is_positive = np.arange(60) < positives
    scores = random.normal(size=60) + 2**0.5 * NormalDist().inv_cdf(truth) * is_positive
    found = jackknife(
        lambda rows: macro_auc(scores[rows, None], is_positive[rows, None]), range(60), np.arange(60) % GROUPS
    )
    supports = {f"class/{name}/support": Estimate.exact(n) for name, n in [("a", positives), ("b", 60 - positives)]}
    return limited_by_rare_classes(found | supports)["auc"]


@pytest.mark.parametrize(("positives", "truth"), [(2, 0.95), (3, 0.8)])
def test_the_interval_of_an_auc_holds_the_truth_with_a_rare_class(positives, truth):
    random = np.random.default_rng(0)
    intervals = [drawn_auc(random, positives, truth).bounded_interval("auc", 60) for _ in range(100)]
    assert np.mean([low <= truth <= high for low, high in intervals]) >= 0.95


def test_two_lucky_records_do_not_make_a_lead_in_auc():
    random = np.random.default_rng(0)
    guessers = [drawn_auc(random, 2, 0.5) for _ in range(200)]
    for others in ([Estimate.exact(0.5)] * 200, guessers[::-1]):
        assert np.mean([one.minus(other).interval()[0] > 0 for one, other in zip(guessers, others, strict=True)]) < 0.03


def test_many_labels_to_a_record_do_not_count_as_more_records():
    supports = {f"class/{name}/support": Estimate.exact(20) for name in range(10)}
    perfect = limited_by_rare_classes(supports | {"f1_macro": Estimate.exact(1)})["f1_macro"]
    assert perfect.bounded_interval("f1_macro", 40) == pytest.approx((40 / (40 + 2.045**2), 1), abs=1e-3)


def test_fewer_mistakes_never_lower_the_interval_of_an_accuracy():
    estimates = [jackknife(mean, np.arange(200) >= wrong, np.arange(200) % GROUPS)["mean"] for wrong in range(8)]
    lows = [each.bounded_interval("accuracy", 200)[0] for each in estimates]
    assert lows == sorted(lows, reverse=True)
    assert lows[1] == pytest.approx(0.972, abs=3e-3)  # Wilson's for 199 of 200
