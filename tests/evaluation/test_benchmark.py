import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.helpers import read_metrics

from facetrain.evaluation.profiling.complexity import count_macs, count_weights
from facetrain.evaluation.profiling.latency import measure_latencies
from facetrain.models.checkpoints import load_weights
from facetrain.storage import model_zoo


def count_macs_in_torch(checkpoint, size):
    network, macs = load_weights(checkpoint).network, []
    for conv in (module for module in network.modules() if isinstance(module, torch.nn.Conv2d)):
        conv.register_forward_hook(lambda conv, _, output: macs.append(output.numel() * conv.weight[0].numel()))
    network(torch.zeros(1, size, size, 3, dtype=torch.uint8))
    return sum(macs)


def test_models_of_every_kind_share_one_table(trained_run_directory, data, command):
    yunet = shutil.copy(data / "peers/yunet/yunet_s_640_640.onnx", "a|<b>.onnx")
    printed = command(
        "benchmark", trained_run_directory, yunet, f"opencv={yunet}", "--sizes", "128", "320", "--rounds", "1"
    ).out
    report = json.loads(Path("output/benchmark/benchmark.json").read_text())
    trained, third_party, opencv = report["models"]

    assert trained["sizes"]["128x128"]["macs"] == count_macs_in_torch(trained_run_directory / "best.ckpt", 128)
    assert third_party["sizes"]["320x320"]["macs"] == count_macs_in_torch(data / "peers/yunet/yunet_s.pth", 320)
    assert (trained["parameters"], trained["bytes"]) == (198_384, (trained_run_directory / "model.onnx").stat().st_size)
    assert trained["ap"] == {"demo_ap": read_metrics(trained_run_directory)["demo_ap"]}
    assert list(opencv["sizes"]["128x128"]) == ["end_to_end_ms"]
    assert f"Threads: 1. {report['hardware']}" in printed and r"a\|&lt;b>.onnx" in printed
    assert Path("output/benchmark/ap_latency.png").exists()


@pytest.mark.parametrize("name", ["model.onnx", "model_int8.onnx"])
def test_kernels_stored_in_half_precision_or_int8_are_counted(name):
    graph = (model_zoo.DIRECTORY / "kestrel" / name).read_bytes()
    assert count_macs(graph, 64, 64) == 9_047_424  # that of the float32 export
    assert count_weights(graph) == pytest.approx(418_417, rel=0.01)


def test_a_bundled_file_has_its_own_ap_from_the_manifest(command):
    names = ["kestrel/model.onnx", "kestrel/model_int8.onnx", "blazeface/model.onnx", "kestrel_large/model.onnx"]
    command("benchmark", *names, "--sizes", "64", "--rounds", "1")
    models = json.loads(Path("output/benchmark/benchmark.json").read_text())["models"]
    metrics_by_name = {
        f"{entry.name}/{result.file}": result.metrics
        for entry in model_zoo.read_manifest()
        for result in entry.results
        if result.benchmark == "WIDER FACE"
    }
    assert [model["ap"] for model in models] == [metrics_by_name.get(name, {}) for name in names]
    assert models[1]["ap"] and models[2]["ap"] and not models[3]["ap"]
    assert Path("output/benchmark/ap_latency.png").is_file()


def test_an_untrained_architecture_can_be_timed(command):
    command("benchmark", "model=blazeface_lite", "--sizes", "64", "--rounds", "1")
    (model,) = json.loads(Path("output/benchmark/benchmark.json").read_text())["models"]
    assert (model["name"], model["parameters"], model["ap"]) == ("blazeface_lite", 170_838, {})


def test_latency_is_the_mean_over_images(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(
        "facetrain.evaluation.profiling.latency.time", SimpleNamespace(perf_counter=lambda: clock.seconds)
    )

    def advance_clock(seconds):
        clock.seconds += seconds

    assert measure_latencies([advance_clock], [0.001, 0.002, 0.009], rounds=4) == [{"end_to_end_ms": 4.0}]


def test_a_directory_gives_forty_images(mini, command, run_failing_command):
    command("benchmark", "kestrel", "--image", mini / "WIDER_val", "--sizes", "64")
    assert json.loads(Path("output/benchmark/benchmark.json").read_text())["images"] == 40
    Path("output/benchmark/ap_latency.png").unlink()
    assert "holds no image" in run_failing_command("benchmark", "kestrel", "--image", "output/benchmark")
