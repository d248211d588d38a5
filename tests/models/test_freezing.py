import pytest
import torch
from support import assert_same_update, load, mean_loss, preview, refusal, train

from accel_train.kernels import cross_entropy
from accel_train.models.freezing import matching

NAMES = ["wte.weight", "h.1.attn.weight", "h.1.attn.bias", "h.2.attn.weight", "h.10.attn.weight"]


@pytest.mark.parametrize(
    ("pattern", "places"),
    [("wte", [0]), ("h.1", [1, 2]), ("h.1.", [1, 2]), ("h.1.*", [1, 2]), ("h.[1-2]", [1, 2, 3]), ("*bias", [2])],
)
def test_a_pattern_matches_whole_parts_of_a_name(pattern, places):
    assert matching("model.freeze", [pattern], NAMES, "parameter") == [NAMES[place] for place in places]


def test_the_rest_trains_as_in_plain_pytorch_and_a_tie_holds(job):
    settings = job("gpt2") | {"model.freeze": "lm_head,h.0", "train.steps": 1, "optimizer.weight_decay": 0.1}
    run, model = train("run", settings), load(settings["model.name"])
    assert "also freezes transformer.wte.weight" in run.messages
    start = {name: each.clone() for name, each in model.state_dict().items()}
    model.lm_head.requires_grad_(False)
    model.transformer.h[0].requires_grad_(False)
    mean_loss(model, preview(settings, 7)).backward()
    for each in model.parameters():
        torch.optim.SGD([each], 0.05, weight_decay=0.1 * (each.ndim > 1)).step()
    assert_same_update(load(run.model).state_dict(), model.state_dict(), start)


def test_a_frozen_output_layer_gets_no_gradient_made(job, monkeypatch):
    made, backward = [], cross_entropy._LinearCrossEntropy.backward

    def watched(*arguments):
        gradients = backward(*arguments)
        made.append(gradients[1] is not None)
        return gradients

    monkeypatch.setattr(cross_entropy._LinearCrossEntropy, "backward", staticmethod(watched))
    for patterns, expected in (("lm_head", False), ("embed_tokens", True)):
        train(patterns, job("llama") | {"model.freeze": patterns, "train.steps": 1})
        assert made[-1] == expected


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ("encoder,embedings", "model.freeze=embedings matches no parameter. The nearest are bert.embeddings."),
        ("bert,cls", "freezes every parameter"),
    ],
)
def test_refusals(job, patterns, message):
    assert message in refusal("train", **job("bert") | {"model.freeze": patterns})
