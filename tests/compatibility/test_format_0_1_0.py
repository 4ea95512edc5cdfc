"""Files that version 0.1.0 stored remain usable. `fixtures/0.1.0` is a small run on the demo scenes, interrupted."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.helpers import REPO
from torch.optim.optimizer import register_optimizer_step_pre_hook

import facetrain
from facetrain.core.image_io import get_sample_image_path, read_image
from facetrain.models.checkpoints import read_checkpoint

STORED = REPO / "tests" / "compatibility" / "fixtures" / "0.1.0"


@pytest.mark.parametrize("name", ["best.ckpt", "model.onnx"])
def test_model_file_gives_stored_candidates(name):
    actual = facetrain.load(STORED / name).backend(
        read_image(get_sample_image_path("astronaut.png"))[None, 96:128, 192:224].copy()
    )
    expected = json.loads((STORED / "candidates.json").read_text())
    np.testing.assert_allclose(actual.boxes[0], expected["boxes"], atol=0.01)
    np.testing.assert_allclose(actual.scores[0], expected["scores"], atol=1e-4)


def test_run_resumes_from_its_stored_step(demo, command, skip_finalization):
    stored, resumed_steps = read_checkpoint(STORED / "last.ckpt"), []
    with register_optimizer_step_pre_hook(lambda *_: resumed_steps.append(None)):
        command("train", f"resume={shutil.copytree(STORED, Path('run'))}", f"data.root={demo}")
    final = read_checkpoint(Path("run/last.ckpt"))
    assert 0 < len(resumed_steps) == 40 - stored["budget"]["step"] < final["budget"]["step"] == 40
    stored_losses, final_losses = (checkpoint["callbacks"]["progress"]["losses"] for checkpoint in (stored, final))
    assert stored_losses and final_losses[: len(stored_losses)] == stored_losses
