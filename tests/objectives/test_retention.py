"""The retention loss."""

import copy
import signal
from pathlib import Path

import pytest
import torch
from support.training import assert_same_weights, call_at_step

from facetrain.configuration.compose import compose_config, instantiate_config
from facetrain.loading import find_checkpoint
from facetrain.models.checkpoints import load_weights, read_checkpoint
from facetrain.objectives.retention import RetentionLoss


@pytest.mark.parametrize("model", ["kestrel", "faster_rcnn"])
def test_the_loss_is_zero_at_the_starting_weights_and_grows_with_the_distance(model):
    torch.manual_seed(0)
    network = instantiate_config(compose_config([f"model={model}", "landmarks=false"])["model"])
    loss = RetentionLoss(network, weight=1)
    loss.freeze_statistics(network)
    images, values = torch.randint(256, (2, 96, 96, 3), dtype=torch.uint8), []
    for scale in (1, 1.01, 1.1):
        scaled_network = copy.deepcopy(network).requires_grad_(False)
        torch._foreach_mul_(list(scaled_network.parameters()), scale)
        values.append(float(loss(scaled_network, images, step=0)))
    assert values[0] == pytest.approx(0, abs=1e-4) and values[0] < values[1] < values[2]


def test_a_second_stage_that_the_starting_weights_lack_estimates_its_statistics():
    start, network = (
        instantiate_config(compose_config([f"model={model}", "landmarks=false"])["model"])
        for model in ("kestrel_lite", "kestrel")
    )
    loss = RetentionLoss(start, weight=1)
    loss.freeze_statistics(network)
    before = {name: buffer.clone() for name, buffer in network.named_buffers()}
    loss(network, torch.randint(256, (2, 96, 96, 3), dtype=torch.uint8), step=0)
    changed_names = [name for name, buffer in network.named_buffers() if not torch.equal(buffer, before[name])]
    assert {name.partition(".")[0] for name in changed_names} == {"roi_head"}


def test_a_resumed_run_keeps_the_starting_statistics_and_repeats_exactly(demo, command, monkeypatch, skip_finalization):
    arguments = ["init=kestrel", "landmarks=false", "data=demo", f"data.root={demo}", "steps=4", "validation.checks=1"]
    arguments += ["augment.batches=[{side:96,images:2}]", "augment.crops_per_image=1"]
    command("train", *arguments, "run_dir=uninterrupted")
    call_at_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGTERM))
    command("train", *arguments, "run_dir=run", status=143)
    command("train", "resume=run")
    assert_same_weights("run", "uninterrupted")
    state = read_checkpoint(Path("run/last.ckpt"))["state_dict"]
    for name, expected in load_weights(find_checkpoint("kestrel")).network.named_buffers():
        assert torch.equal(state[f"network.{name}"], expected), name
