import pytest
import torch
import transformers
from pydantic import ValidationError

from accel_train.optim.schedules import Schedule
from accel_train.registry import SCHEDULES

pytestmark = pytest.mark.quick


def rates(name, total, peak=1.0, **options):
    schedule = SCHEDULES[name](**options)
    return [schedule.rate(step, total, peak) for step in range(1, total + 1)]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("linear", {"warmup": 2}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("linear", {"warmup": 4, "min_lr": 0.6}, [0.25, 0.5, 0.75, 1, 1, 0.6]),
        ("linear", {}, [1]),
        ("linear", {"warmup": 2}, [0.5, 1]),
        ("cosine", {"warmup": 4}, [0.25, 0.5]),
        ("cosine", {"warmup": 1}, [1, 1, 0.75, 0.25]),
        ("constant", {"warmup": 0.3}, [0.5, 1, 1, 1]),
        ("wsd", {"warmup": 2, "decay": 4}, [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]),
        ("wsd", {"decay": 0.3}, [1, 1, 1, 1, 0.5]),
        ("wsd", {"warmup": 2, "decay": 100}, [0.5, 1, 1, 0.5]),
    ],
)
def test_rates(name, options, expected):
    assert rates(name, len(expected), **options) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_the_fall_is_that_of_transformers(name):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    (curve,) = transformers.get_scheduler(name, optimizer, num_warmup_steps=7, num_training_steps=50).lr_lambdas
    assert rates(name, 50, peak=0.3, warmup=7)[7:] == pytest.approx([0.3 * curve(done) for done in range(7, 50)])


@pytest.mark.parametrize(("share", "total", "steps"), [(0.07, 100, 7), (0.071, 100, 8), (1e-5, 10, 1), (0, 10, 0)])
def test_a_share_is_rounded_up_without_float_error(share, total, steps):
    assert SCHEDULES["linear"](warmup=share).warmup_steps(total) == steps


@pytest.mark.parametrize("key", ["warmup", "decay"])
def test_part_of_a_step_is_refused(key):
    with pytest.raises(ValidationError, match="whole number of steps"):
        SCHEDULES["wsd"](**{key: 2.5})


def test_a_plugin_s_schedule_sees_the_warm_up_of_the_run_that_is_extended():
    class InverseSqrt(Schedule):
        def factor(self, step, total):
            return (self.warmup_steps(total) / step) ** 0.5

    extended = InverseSqrt(warmup=0.1).with_warmup_horizon(40)
    assert [extended.rate(step, 1000, 1.0) for step in (2, 4, 16)] == [0.5, 1, 0.5]
