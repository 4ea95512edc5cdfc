"""Which file of a directory is loaded, and that the size of a job does not change a result."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

import facetrain
from facetrain.core.image_io import read_image, write_image
from facetrain.inference.backends.sessions import SESSIONS, import_onnxruntime
from facetrain.storage.model_zoo import DIRECTORY

KESTREL_DIRECTORY = DIRECTORY / "kestrel"
BOTH_RUNTIMES = ["openvino", "onnxruntime"]


def copy_with_int8_record(runtimes, origin):
    directory = Path(shutil.copytree(KESTREL_DIRECTORY, "run"))
    model = onnx.load(directory / "model_int8.onnx")
    (entry,) = (entry for entry in model.metadata_props if entry.key == "facetrain")
    entry.value = json.dumps(json.loads(entry.value) | {"runtimes": runtimes, "origin": origin})
    onnx.save(model, directory / "model_int8.onnx")
    return directory


def get_selection(*arguments, **options):
    protocol = facetrain.load(*arguments, **options).protocol
    return Path(protocol["weights"]).name, protocol["runtime"]


def read_vga_images(mini, count):
    paths = sorted(mini.glob("WIDER_val/images/*/*.jpg"))[::5][:count]
    return [cv2.resize(read_image(path), (640, 480), interpolation=cv2.INTER_AREA) for path in paths]


@pytest.mark.parametrize(
    ("runtimes", "speedups", "runtime", "expected"),
    [
        (BOTH_RUNTIMES, (2, 1.5), "auto", ("model_int8.onnx", "openvino")),
        (BOTH_RUNTIMES, (2, 1.5), "onnxruntime", ("model_int8.onnx", "onnxruntime")),
        (BOTH_RUNTIMES[::-1], (1.5, 2), "auto", ("model_int8.onnx", "onnxruntime")),
        (BOTH_RUNTIMES, (2, 1.0), "onnxruntime", ("model.onnx", "onnxruntime")),
        (["openvino"], (2, 1.5), "onnxruntime", ("model.onnx", "onnxruntime")),
        ([], (2, 1.5), "auto", ("model.onnx", "onnxruntime")),
        (BOTH_RUNTIMES, None, "auto", ("model_int8.onnx", "openvino")),  # as 0.3.1 recorded it
        (BOTH_RUNTIMES, None, "onnxruntime", ("model.onnx", "onnxruntime")),
    ],
)
def test_int8_is_loaded_where_it_keeps_the_ap_and_is_faster(runtimes, speedups, runtime, expected):
    origin = {"int8_speedups": dict(zip(BOTH_RUNTIMES, speedups, strict=True))} if speedups else {}
    assert get_selection(copy_with_int8_record(runtimes, origin), runtime=runtime) == expected


def test_the_plain_install_loads_int8_only_with_avx2(monkeypatch):
    monkeypatch.setattr("facetrain.inference.backends.sessions.find_spec", lambda _: None)
    assert get_selection() == ("model_int8.onnx", "onnxruntime")
    with pytest.raises(facetrain.FacetrainError, match=r"\[openvino\]"):
        facetrain.load(runtime="openvino")
    monkeypatch.setattr("cv2.checkHardwareSupport", lambda _: False)
    assert get_selection() == ("model.onnx", "onnxruntime")


def test_a_third_party_file_runs_on_onnxruntime(data):
    assert get_selection(data / "peers/yunet/yunet_n_dynamic.onnx")[1] == "onnxruntime"


def test_onnxruntime_fuses_the_whole_trunk_into_integer_kernels():
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "optimized.onnx", 3
    onnxruntime.InferenceSession(KESTREL_DIRECTORY / "model_int8.onnx", options)
    operators = [node.op_type for node in onnx.load("optimized.onnx").graph.node]
    # Each of two passes has 14 convolutions and 5 sums; one downscales; the second stage has 6 and 1.
    assert [operators.count(name) for name in ("QLinearConv", "QLinearAdd", "Conv")] == [35, 10, 1]
    assert "Resize" not in operators


@pytest.mark.parametrize("runtime", SESSIONS)
def test_a_static_shape_program_scores_as_the_dynamic_one(runtime, mini):
    graph = (KESTREL_DIRECTORY / "model_int8.onnx").read_bytes()
    dynamic, static = (SESSIONS[runtime](graph, "kestrel", threads, "cpu") for threads in (2, 1))
    dynamic.max_static_pixels, static.compiles_lazily = 0, True
    for image in read_vga_images(mini, 20):
        np.testing.assert_allclose(dynamic(image[None])[1], static(image[None])[1], atol=1e-5)


def test_a_photo_has_the_same_faces_in_a_small_and_in_a_large_job(mini, command):
    def detect_faces(output_directory):
        command("detect", "photos", "--output", output_directory)
        records = map(json.loads, Path(output_directory, "detections.jsonl").read_text().splitlines())
        return [[[*face["box"], face["score"]] for face in record["faces"]] for record in records][-10:]

    for index, image in enumerate(read_vga_images(mini, 10)):
        write_image(Path(f"photos/photo_{index}.png"), image)
    expected = detect_faces("small")
    for index in range(120):
        write_image(Path(f"photos/blank_{index}.png"), np.zeros((32, 32, 3), np.uint8))
    assert detect_faces("large") == expected and any(expected)


def test_small_crops_leave_static_programs_for_frames(monkeypatch):
    session, compiled_shapes = SESSIONS["onnxruntime"]((KESTREL_DIRECTORY / "model.onnx").read_bytes(), "kestrel"), []
    monkeypatch.setattr(session, "_compile_for_shape", lambda shape: compiled_shapes.append(shape) or len)
    for height, width in [*((32, 32 * index) for index in range(1, 21)), (480, 640)]:
        for _ in range(40):
            session._select_program(np.zeros((1, height, width, 3), np.uint8))
    assert len(compiled_shapes) == 13 and compiled_shapes[-1] == (1, 480, 640, 3)


def test_large_photos_of_many_sizes_get_few_static_programs(monkeypatch):
    session, compiled_shapes = SESSIONS["openvino"]((KESTREL_DIRECTORY / "model.onnx").read_bytes(), "kestrel"), []
    monkeypatch.setattr(session, "_compile_for_shape", lambda shape: compiled_shapes.append(shape) or len)
    for height, width in [*((2048, 1536 + 32 * index) for index in range(16)), (480, 640)]:
        for _ in range(20):
            session._select_program(np.zeros((1, height, width, 3), np.uint8))
    assert compiled_shapes == [(1, 2048, 1536, 3), (1, 2048, 1568, 3), (1, 480, 640, 3)]
