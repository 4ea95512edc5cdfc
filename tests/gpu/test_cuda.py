"""The device path on a real GPU. Compilation makes these take several minutes."""

import logging
from contextlib import closing
from pathlib import Path

import pytest
import torch
from support.batches import build_augmentation
from support.helpers import read_metrics
from support.training import call_at_step

import facetrain
from facetrain.configuration.compose import compose_config
from facetrain.configuration.schema import parse_config
from facetrain.data.cpu.image_cache import ImageCache
from facetrain.data.device.source import DeviceBatchSource
from facetrain.datasets.public.demo import Demo
from facetrain.models.checkpoints import read_checkpoint
from facetrain.training.distributed import DistributedContext
from facetrain.training.network.procedure import assemble_module, prepare_execution

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

CUDA = torch.device("cuda", 0)
SMALL_BATCH = ["augment.batches=[{side:128,images:12}]", "augment.crops_per_image=2", "loader.workers=0"]


@pytest.mark.parametrize("capacity_bytes", [1e9, 4e6])
def test_cuda_renders_the_same_batches_as_the_cpu(capacity_bytes, demo):
    cache, augment = ImageCache(Demo(demo).read_samples("train")), build_augmentation("mosaic", crops_per_image=2)
    actual, expected = (
        DeviceBatchSource(cache, augment, 0, device, capacity_bytes).iterate_batches()
        for device in (CUDA, torch.device("cpu"))
    )
    with closing(actual), closing(expected):
        for _ in range(20):
            torch.testing.assert_close(next(actual)[0].cpu().int(), next(expected)[0].int(), rtol=0, atol=2)


@pytest.mark.parametrize("model", ["kestrel", "blazeface"])
def test_eager_step_does_not_synchronize_with_the_host(model, demo):
    config = parse_config(compose_config([f"model={model}", "steps=10", *SMALL_BATCH]))
    module, augmentation = assemble_module(config)
    datamodule = prepare_execution(
        module, augmentation, Demo(demo).read_samples("train"), None, CUDA, DistributedContext()
    )
    with closing(datamodule):
        batches, optimizer = datamodule.train_dataloader(), module.to(CUDA).configure_optimizers()
        try:
            for mode in ("default", "error", "error"):
                torch.cuda.set_sync_debug_mode(mode)
                sum(module.compute_losses(*next(batches), 0).values()).backward()
                optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("model", ["kestrel", "blazeface"])
def test_captured_run_learns_and_exports(model, demo, monkeypatch):
    replay, replays, warnings = torch.cuda.CUDAGraph.replay, [], []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    logger = logging.getLogger("facetrain.training.network.compilation")
    monkeypatch.setattr(logger, "warning", lambda *arguments: warnings.append(arguments))
    overrides = [f"model={model}", "data=demo", f"data.root={demo}", "steps=400", "trainer.compile=true", *SMALL_BATCH]
    run = facetrain.train_model(overrides, run_directory="run")
    assert not warnings and len(replays) > 2.5 * 400  # forward, backward and optimizer
    assert read_metrics(run.directory)["demo_ap"] > 0.8 and (run.directory / "model.onnx").is_file()


def test_resumed_run_repeats_an_uninterrupted_one(demo, monkeypatch, skip_finalization):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    overrides = ["model=kestrel", "data=demo", f"data.root={demo}", "steps=12", "save_every=0.001s", *SMALL_BATCH]
    facetrain.train_model(overrides, run_directory="expected")
    call_at_step(monkeypatch, 7, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        facetrain.train_model(overrides, run_directory="actual")
    facetrain.train_model(["resume=actual"])
    actual, expected = (read_checkpoint(Path(name, "last.ckpt"))["state_dict"] for name in ("actual", "expected"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
