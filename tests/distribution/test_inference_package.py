"""facetrain-inference, in a virtual environment that has its declared dependencies and nothing else."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support.helpers import PORTRAIT, REPO
from support.media import write_clip

import facetrain
from facetrain.cli import COMMANDS, INFERENCE_COMMANDS

PACKAGE_DIRECTORY = REPO / "packages" / "inference"
INSTALL_COMMAND = "pip uninstall -y facetrain-inference && pip install ."
PIP_INSTALL = ["-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--no-build-isolation"]


def read_project(directory):
    return tomllib.loads((directory / "pyproject.toml").read_text())["project"]


def run_command(*arguments, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def link_dependencies(requirements, site_directory):
    """Symlink the installed distributions that `requirements` need, transitively, into `site_directory`."""
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            distribution = importlib.metadata.distribution(requirement.name)
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (site_directory / name).exists():
                    (site_directory / name).symlink_to(distribution.locate_file(name))
            link_dependencies(distribution.requires or [], site_directory)


def list_files(directory):
    paths = [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
    return {path.as_posix() for path in paths if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def environment_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inference")
    run_command(sys.executable, "-m", "build", "--no-isolation", "--outdir", directory / "dist", PACKAGE_DIRECTORY)
    (wheel,) = (directory / "dist").glob("*.whl")  # built from the source archive
    venv.create(directory, symlinks=True)
    run_command(sys.executable, "-m", "pip", "--python", directory, *PIP_INSTALL[2:], wheel)
    link_dependencies(read_project(PACKAGE_DIRECTORY)["dependencies"], get_site_directory(directory))
    return directory


def get_site_directory(environment_directory):
    return Path(sysconfig.get_path("purelib", "venv", {"base": environment_directory}))


def test_requirements_equal_those_of_the_full_package():
    inference_project, full_project = read_project(PACKAGE_DIRECTORY), read_project(REPO)
    assert set(inference_project["dependencies"]) < set(full_project["dependencies"])
    for extra, requirements in inference_project["optional-dependencies"].items():
        assert set(requirements) <= {*full_project["dependencies"], *full_project["optional-dependencies"][extra]}
    assert inference_project["requires-python"] == full_project["requires-python"]


def test_wheel_and_git_url_install_the_sources_and_the_kestrels_without_checkpoints(environment_directory, tmp_path):
    for name in ("facetrain", "packages"):
        shutil.copytree(REPO / name, Path("clone", name), ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(REPO / "LICENSE", "clone")
    git = ["git", "-C", "clone", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Add the sources"]):
        run_command(*git, *arguments)
    url = f"git+{(tmp_path / 'clone').as_uri()}#subdirectory=packages/inference"
    run_command(sys.executable, *PIP_INSTALL, "--target", "site", url)
    source_files = {name for name in list_files(REPO / "facetrain") if not name.endswith(".ckpt")}
    edition_files = {name for name in source_files if name.startswith(("weights/blazeface", "weights/faceboxes"))}
    expected_files = source_files - edition_files - {"configs.py"} | {"LICENSE"}
    assert list_files(Path("site/facetrain")) == expected_files
    assert list_files(get_site_directory(environment_directory) / "facetrain") == expected_files


def test_load_gives_the_same_faces_without_torch(environment_directory):
    script = f"""
import importlib.util, facetrain
assert not importlib.util.find_spec("torch")
print(facetrain.load()({str(PORTRAIT)!r}).boxes.ravel().tolist())"""
    boxes = json.loads(run_command(environment_directory / "bin/python", "-c", script).stdout)
    expected_boxes = facetrain.load(runtime="onnxruntime")(PORTRAIT).boxes.ravel().tolist()
    assert len(boxes) == 4 and boxes == pytest.approx(expected_boxes, abs=0.1)


def test_detect_processes_an_image_and_a_video(environment_directory):
    video_path = write_clip("clip.mp4", frames=3)
    run_command(environment_directory / "bin/facetrain", "detect", PORTRAIT, video_path, "--draw", "--blur", "--align")
    records = map(json.loads, Path("output/detect/detections.jsonl").read_text().splitlines())
    assert [len(record["faces"]) for record in records] == [1] * 4
    assert list(Path("output/detect/blurred").rglob("*.mp4"))


def test_models_lists_the_bundled_models(environment_directory):
    lines = run_command(environment_directory / "bin/facetrain", "models").stdout.splitlines()
    assert {"kestrel (default)", "kestrel_large", "blazeface (in the full package)"} <= set(lines)


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in INFERENCE_COMMANDS])
def test_other_commands_name_the_full_install(name, environment_directory):
    (line,) = run_command(environment_directory / "bin/facetrain", name, status=1).stderr.splitlines()
    assert f"`facetrain {name}`" in line and line.endswith(INSTALL_COMMAND)


@pytest.mark.parametrize(
    "arguments",
    [
        ["-w", REPO / "tests/compatibility/fixtures/0.1.0/best.ckpt"],
        ["-w", REPO / "tests/compatibility/fixtures/0.1.0/best.ckpt", "--runtime", "onnxruntime"],
        ["-w", "pnet.pt"],
        ["--runtime", "torch"],
        ["-w", "blazeface"],
    ],
    ids=["checkpoint", "checkpoint_export", "mtcnn", "torch_runtime", "edition"],
)
def test_unavailable_weights_name_the_full_install(arguments, environment_directory):
    Path("pnet.pt").write_bytes(b"PK")
    result = run_command(environment_directory / "bin/facetrain", "detect", PORTRAIT, *arguments, status=1)
    (line,) = result.stderr.splitlines()
    assert line.endswith(INSTALL_COMMAND)


def test_third_party_onnx_files_run_unless_their_fixed_size_needs_onnx(environment_directory, data):
    command = [environment_directory / "bin/facetrain", "detect", PORTRAIT, "-w"]
    assert "1 faces" in run_command(*command, data / "peers/yunet/yunet_n_dynamic.onnx").stdout
    (line,) = run_command(*command, data / "peers/yunet/yunet_n_640_640.onnx", status=1).stderr.splitlines()
    assert line.endswith("pip install onnx")
