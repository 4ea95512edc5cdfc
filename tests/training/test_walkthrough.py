"""The commands of docs/walkthrough.md run as they are printed."""

import json
import re
import shlex
from pathlib import Path
from statistics import mean

import numpy as np
from support.helpers import PORTRAIT, PORTRAIT_FACE, REPO, read_metrics
from support.training import stub_export

from facetrain.core.boxes import compute_iou
from facetrain.core.image_io import read_image, write_image
from facetrain.core.image_ops import resize_image
from facetrain.models.checkpoints import load_weights

SHORT_RUN = "steps=2 validation.checks=1 augment.batches=[{side:96,images:2}] augment.crops_per_image=1"
IMAGE_COUNT, SCALE = 12, 0.2


def test_unlabelled_photos_become_a_latex_table_and_a_model_file(command, monkeypatch):
    stub_export(monkeypatch)  # in the three runs; `facetrain export` is not affected
    portrait = resize_image(read_image(PORTRAIT), SCALE)
    for index in range(IMAGE_COUNT):
        write_image(Path(f"photos/{index}.jpg"), np.pad(portrait, [(0, 0), (4 * index, 0), (0, 0)]))
    script = "".join(re.findall(r"```bash\n(.*?)```", (REPO / "docs/walkthrough.md").read_text(), re.DOTALL))
    lines = map(shlex.split, script.replace("budget=5m", SHORT_RUN).splitlines())
    outputs = {name: command(name, *arguments).out for _, name, *arguments in lines}

    runs = sorted(Path("output/tuned").iterdir())
    assert [load_weights(run / "last.ckpt").spec.origin["seed"] for run in runs] == [0, 1, 2]
    assert len({(run / "val.txt").read_text() for run in runs}) == 1
    (row,) = [line for line in outputs["compare"].splitlines() if r"\pm" in line and "&" in line]
    assert r"\begin{tabular}" in outputs["compare"]
    assert f"{mean(read_metrics(run)['ap50'] for run in runs):.3f}" in row
    records = list(map(json.loads, Path("output/detect/detections.jsonl").read_text().splitlines()))
    assert [len(record["faces"]) for record in records] == [1] * IMAGE_COUNT
    assert compute_iou(np.array([records[0]["faces"][0]["box"]]), SCALE * PORTRAIT_FACE).item() > 0.6
