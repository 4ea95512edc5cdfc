"""The examples in the manual run as they are printed."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.helpers import REPO, read_metrics

import facetrain
from facetrain.core.boxes import compute_iou

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]


def read_code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (REPO / "docs" / page).read_text(), re.DOTALL)


def test_the_bare_onnxruntime_example_finds_what_facetrain_finds(trained_run_directory, demo):
    shutil.copy(trained_run_directory / "model.onnx", "model.onnx")
    shutil.copy(demo / "WIDER_val/images/demo/val_001.jpg", "photo.jpg")
    example = {}
    exec(read_code_blocks("onnx.md", "python")[0], example)
    expected = facetrain.load("model.onnx", size="native")("photo.jpg")
    assert len(example["faces"]) == len(expected) > 0
    assert np.diag(compute_iou(np.array(example["faces"]), expected.boxes)).min() > 0.7


def test_custom_backbone_and_loss_train_and_load(command, run_failing_command, monkeypatch, tmp_path):
    for block in read_code_blocks("extending.md", "(?:python|yaml)"):
        path = (
            Path(block.partition("\n")[0].removeprefix("# "))
            if not block.startswith("# @")
            else Path(block.split("\n")[1][2:])
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(block)
    monkeypatch.syspath_prepend(tmp_path)
    _, _, _, *arguments = shlex.split(read_code_blocks("extending.md", "bash")[0].replace("\\\n", ""))
    command("train", *arguments)
    assert read_metrics("output/mine")["demo_ap"] > 0.3
    assert "FACETRAIN_ALLOW=my_parts" in run_failing_command("export", "-w", "output/mine")
    monkeypatch.setenv("FACETRAIN_ALLOW", "my_parts")
    assert type(facetrain.load("output/mine/best.ckpt").backend.network.backbone).__module__ == "my_parts"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
