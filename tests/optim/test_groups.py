"""The schedule scales the rates of an optimizer's groups alike."""

import pytest
import torch

from accel_train.optim.optimizers import OptimizerChoice, build_optimizer, set_lr

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("groups", "options", "halved"),
    [
        ([{}, {"lr": 0.0}], {"lr": 0.2}, [0.1, 0]),
        ([{"lr": 0.8}, {"lr": 0.02}], {}, [0.4, 0.01]),
        ([{"lr": 0.02}], {"lr": 0.2}, [0.01]),
        ([{}, {}], {}, [0.1, 0.1]),
    ],
    ids=["one apart", "all apart", "only one left", "no rate given"],
)
def test_groups_keep_their_ratios_also_after_a_rate_of_zero(groups, options, halved):
    class Choice(OptimizerChoice):
        def build(self, parameters):
            return torch.optim.Adam([{"params": [torch.zeros(1)], **group} for group in groups], **options)

    optimizer = build_optimizer(Choice(lr=0.2), {}, torch.float32)
    set_lr(optimizer, 0)
    set_lr(optimizer, 0.1)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx(halved)
