"""The device path without a GPU: static shapes, tracing, the eager fallback, and the settings that follow a GPU."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.training import assert_same_weights, call_at_step
from torch._subclasses import FakeTensorMode

import facetrain
from facetrain import FacetrainError
from facetrain.configuration.compose import compose_config
from facetrain.configuration.schema import parse_config
from facetrain.data.device.transforms import RenderParameters, render_batch
from facetrain.inference.backends.base import Candidates
from facetrain.objectives.assigners.base import Targets
from facetrain.objectives.assigners.simota import SimOTA
from facetrain.training.distributed import DistributedContext
from facetrain.training.network import hardware
from facetrain.training.network.batched_backend import BatchedBackend
from facetrain.training.network.compilation import CompiledLosses
from facetrain.training.network.execution import check_execution, plan_execution
from facetrain.training.network.procedure import assemble_module
from facetrain.training.network.trainer_factory import build_trainer

CUDA = torch.device("cuda", 0)


@pytest.fixture
def messages():
    """The package's log messages."""
    records, handler, logger = [], logging.Handler(), logging.getLogger("facetrain.training.network")
    handler.emit = lambda record: records.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield records
    logger.setLevel(logging.NOTSET)
    logger.removeHandler(handler)


def build_module(*overrides):
    return assemble_module(parse_config(compose_config(list(overrides))))


def create_targets(device="cpu"):
    boxes = torch.tensor([[10.0, 10, 40, 40], [20, 5, 30, 20]])
    columns = torch.rand(2, 5, 2), torch.zeros(2, dtype=torch.bool), torch.arange(2), torch.ones(2), torch.arange(2)
    return Targets(boxes, *columns).pad_rows(8, 2).map_columns(partial(create_empty_like, device=device))


def create_empty_like(tensor, device):
    if device == "cpu":
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def run_valueless_step(module, device):
    """Tensors on `device` have no values, so a data-dependent shape or a host synchronization raises."""
    for layer in module.network.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            setattr(layer, name, torch.nn.Parameter(create_empty_like(parameter, device)))
        for name, buffer in layer.named_buffers(recurse=False):
            setattr(layer, name, create_empty_like(buffer, device))
    tables = torch.zeros(5, 2, 3), torch.zeros(5, 3).long(), torch.zeros(2, 3).long(), torch.zeros(2, 3, 7)
    parameters = RenderParameters(*(create_empty_like(table, device) for table in tables))
    images = render_batch(torch.empty(10**10, 3, dtype=torch.uint8, device=device), parameters, 64, 0)
    return sum(module.compute_losses(images, create_targets(device), 0).values())


@pytest.mark.parametrize("overrides", [["model=kestrel", "landmarks=true", "model.class_count=3"], ["model=blazeface"]])
def test_step_runs_on_fake_cuda_tensors(overrides, monkeypatch):
    """Autograd needs a real CUDA device, so the backward pass runs on the meta device instead."""
    module, _ = build_module(*overrides)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which rejects the meta device
        run_valueless_step(module, "meta").backward()
    assert all(parameter.grad is not None for parameter in module.network.parameters())
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert run_valueless_step(module, "cuda").is_cuda
        for parameter in module.network.parameters():
            parameter.grad = torch.empty_like(parameter)
        optimizer = module.configure_optimizers()
        optimizer.step()
    assert all(state["mean"].is_cuda for state in optimizer.state.values()) and optimizer.state


def test_iou_matcher_and_mined_softmax_trace_as_one_graph():
    module, _ = build_module("model=ssd", "landmarks=true")
    output, targets = module.network(torch.zeros(2, 64, 64, 3, dtype=torch.uint8)), create_targets()
    actual = torch.compile(module.objective.__call__, fullgraph=True, backend="eager")(output, targets)
    torch.testing.assert_close(actual, module.objective(output, targets))


def test_traced_run_equals_an_interrupted_eager_run(demo, monkeypatch, messages, skip_finalization):
    overrides = [
        "model=kestrel",
        "data=demo",
        f"data.root={demo}",
        "steps=10",
        "validation.checks=1",
        "save_every=0.01s",
    ]
    overrides += [
        "augment.batches=[{side:64,images:2,tiles:[1,2]}]",
        "augment.crops_per_image=2",
        "loader.pool_gb=0.004",
    ]
    overrides += ["optim.frozen_norm_fraction=0", "trainer.precision=32-true", "trainer.accelerator=cpu"]
    graphs = []

    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    facetrain.train_model([*overrides, "trainer.compile=true"], run_directory="traced")
    assert [message for message in messages if "eagerly" in message] == []
    assert len(graphs) == 3  # augmentation, losses, optimizer
    assert not any("100%" in message for message in messages)  # the pool rotates

    call_at_step(monkeypatch, 6, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        facetrain.train_model([*overrides, "loader.on_device=true"], run_directory="eager")
    facetrain.train_model(["resume=eager"])
    assert_same_weights("traced", "eager")


@pytest.mark.parametrize("failing_pass", ["forward", "backward"])
def test_failed_compilation_falls_back_to_the_same_eager_step(failing_pass, monkeypatch, messages):
    layer, calls = torch.nn.BatchNorm1d(3, momentum=0.5), []

    def compute_losses(images, _targets, _phase):
        return {"class": (layer(images) * torch.rand(4, 3)).sum()}

    def fail(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    def call_compiled(*arguments):
        calls.append(losses := compute_losses(*arguments))
        fail() if failing_pass == "forward" else losses["class"].register_hook(fail)
        return losses

    monkeypatch.setattr(torch, "compile", lambda *_, **__: call_compiled)
    compiled, arguments = CompiledLosses(compute_losses, layer, capture=False), (torch.rand(4, 3), create_targets(), 0)
    torch.manual_seed(0)
    actual = compiled(*arguments)
    actual["class"].backward()
    torch.testing.assert_close(layer.running_mean, arguments[0].mean(dim=0) / 2)  # one update
    torch.manual_seed(0)
    assert actual == compute_losses(*arguments)
    compiled(*arguments)
    assert len(calls) == 1 and len(messages) == 1 and "runs eagerly" in messages[0] and "capturing" in messages[0]


@pytest.fixture
def plan_on_gpu(monkeypatch):
    """Plan a run on a stubbed GPU, by default an H100."""

    def plan(module, augmentation, multiprocessor_count=132, memory_bytes=85e9, world_size=1):
        properties = SimpleNamespace(multi_processor_count=multiprocessor_count)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0.95 * memory_bytes, memory_bytes))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
        check_execution(module.config, augmentation, world_size)
        return plan_execution(module, augmentation, CUDA, world_size)

    return plan


def test_batch_size_learning_rate_and_pool_follow_the_gpu(plan_on_gpu):
    parts = build_module("model=kestrel")
    large, small = plan_on_gpu(*parts), plan_on_gpu(*parts, 30, 8e9)
    assert large.on_device and large.pads_targets and large.compiles
    assert large.batches[0].images > small.batches[0].images > 3 and large.lr_scale < small.lr_scale < 1
    assert large.pool_bytes > 45e9 and 2e9 < small.pool_bytes < 5.5e9  # WIDER FACE takes 45 GB
    on_cpu = plan_execution(*parts, torch.device("cpu"), 1)
    assert (on_cpu.batches, on_cpu.lr_scale, on_cpu.on_device, on_cpu.compiles) == (parts[1].batches, 1, False, False)
    counted = plan_on_gpu(*build_module("model=kestrel", "steps=100"))
    assert (counted.batches, counted.lr_scale, counted.compiles) == (parts[1].batches, 1, False)


def test_global_batch_is_divided_among_the_processes_and_never_scaled(plan_on_gpu):
    parts = build_module("augment=paddle", "++augment.global_batch=true")
    assert [plan_on_gpu(*parts, world_size=size).batches[0].images for size in (1, 4)] == [32, 8]
    with pytest.raises(FacetrainError, match="32 images in total, which 3 processes"):
        plan_on_gpu(*parts, world_size=3)


def test_log_names_the_part_that_prevents_compilation(plan_on_gpu, messages):
    class OwnAssigner(SimOTA):
        pass

    module, augmentation = build_module("model=kestrel_lite")
    object.__setattr__(module.objective, "assigner", OwnAssigner())
    plan = plan_on_gpu(module, augmentation)
    assert plan.on_device and not plan.pads_targets and not plan.compiles
    assert "The step runs eagerly, because OwnAssigner has data-dependent shapes" in messages


def test_color_transform_without_a_device_version_selects_the_loader_or_is_rejected(plan_on_gpu, messages):
    overrides = "model=kestrel_lite", "+augment.colour.Blur={p:0.1}"
    assert not plan_on_gpu(*build_module(*overrides)).on_device and "augment.colour.Blur" in messages[0]
    with pytest.raises(FacetrainError, match=r"augment\.colour\.Blur"):
        plan_on_gpu(*build_module(*overrides, "loader.on_device=true"))


def test_auto_selects_mps_for_one_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(hardware.MPSAccelerator, "is_available", lambda: True)
    cases = ("auto", 1), ("auto", 2), ("cpu", 1)
    assert [hardware.select_accelerator(*case) for case in cases] == ["mps", "cpu", "cpu"]
    assert hardware.select_precision("mps") == "32-true"


@pytest.mark.parametrize(("visible_count", "expected_index"), [(1, 0), (4, 3)])
def test_slurm_task_uses_its_own_gpu_with_and_without_gpus_per_task(visible_count, expected_index, monkeypatch):
    variables = {"NTASKS": 8, "STEP_NUM_TASKS": 8, "NTASKS_PER_NODE": 4, "NNODES": 2, "PROCID": 7, "LOCALID": 3}
    for name, value in (variables | {"NODEID": 1, "JOB_NAME": "faces"}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible_count)
    monkeypatch.setattr("lightning.fabric.utilities.rank_zero.rank_zero_only.rank", 0)  # the trainer changes these
    monkeypatch.setattr("lightning_utilities.core.rank_zero.rank_zero_only.rank", 0, raising=False)
    settings = parse_config(compose_config(["trainer=ddp", "trainer.precision=32-true"])).trainer
    trainer = build_trainer(settings, DistributedContext.from_environment())
    trainer.strategy.cluster_environment.validate_settings(trainer.num_devices, trainer.num_nodes)
    assert trainer.strategy.root_device == torch.device("cuda", expected_index)
    assert (trainer.global_rank, trainer.world_size) == (7, 8)


def test_batched_backend_batches_queued_images_of_equal_shape():
    batch_sizes, is_released = [], threading.Event()

    def run_backend(images):
        is_released.wait(30)
        batch_sizes.append(len(images))
        return Candidates(np.zeros((len(images), 1, 4)), images[:, 0, :1, 0])

    run_backend.spec = run_backend.runtime = None
    backend, images = BatchedBackend(run_backend), [np.full((1, 4 + i % 2, 4, 3), i) for i in range(7)]
    with ThreadPoolExecutor(7) as executor:
        futures = [executor.submit(backend, image) for image in images]
        threading.Timer(0.3, is_released.set).start()
    assert [future.result().scores.tolist() for future in futures] == [[[i]] for i in range(7)]
    assert sum(batch_sizes) == 7 and len(batch_sizes) <= 3
