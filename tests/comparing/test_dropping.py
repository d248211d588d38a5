import pytest

from accel_train.comparing.dropping import Curve, Rival, hopeless_at


def curve(losses, every=10, warmup=0):
    return Curve([(every * at, -loss) for at, loss in enumerate(losses, 1)], 8 * every, warmup)


LEADER = Rival("leader", curve([5.4, 5.0, 4.8, 4.6, 4.5, 4.4, 4.3, 4.2]), -4.2)


@pytest.mark.parametrize("every", [1, 10, 1000])
def test_a_trial_that_hardly_learns_is_dropped_after_a_quarter_of_any_length(every):
    assert hopeless_at(curve([6.4, 6.39, 6.38], every), [LEADER]) == 2 * every


def test_a_trial_that_is_behind_and_gaining_is_kept():
    assert hopeless_at(curve([6.4, 6.1, 5.7, 5.3, 4.9, 4.6, 4.3, 4.1]), [LEADER]) is None


def test_a_flat_trial_is_kept_for_what_a_cool_down_may_bring():
    cooled = Rival("cooled", curve([5.0, 4.9, 4.9, 4.9, 4.9, 4.9, 4.5, 4.0]), -4.0)
    assert hopeless_at(curve([4.85] * 6), [cooled]) is None
    assert hopeless_at(curve([5.05] * 6), [cooled]) == 20


def test_a_trial_may_stay_on_its_plateau_twice_as_long_as_the_leader():
    quick = Rival("quick", curve([0.49, 0.49, 0.27, 0.25, 0.24, 0.25, 0.24, 0.24]), -0.24)
    assert hopeless_at(curve([0.49, 0.51, 0.49, 0.49, 0.3, 0.25, 0.23, 0.22]), [quick]) is None
    assert hopeless_at(curve([0.49] * 8), [quick]) == 60


def test_one_bad_validation_drops_nothing():
    assert hopeless_at(curve([5.3, 4.9, 9.0, 4.5]), [LEADER]) is None


def test_nothing_is_dropped_in_its_warm_up_near_its_end_or_without_a_rivals_curve():
    flat = [6.4] * 8
    assert hopeless_at(curve(flat, warmup=40), [LEADER]) == 50
    assert hopeless_at(curve(flat, warmup=60), [LEADER]) is None
    assert hopeless_at(curve(flat), [Rival("scored once", Curve([(80, -4.2)], 80), -4.2)]) is None
