import os
import subprocess
import sys
from pathlib import Path

from support.helpers import REPO, read_metrics


def test_the_wheel_trains_outside_the_checkout(tmp_path):
    def run_python(*arguments, **options):
        return subprocess.run(
            [sys.executable, *arguments], check=True, capture_output=True, text=True, **options
        ).stdout

    run_python("-m", "build", "--no-isolation", "--outdir", "dist", REPO)  # by way of the source archive
    run_python("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", *Path("dist").glob("*.whl"))
    installed = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert str(tmp_path / "site") in run_python(
        "-c", "from facetrain import configs; print(configs.__path__)", **installed
    )
    run_python("site/bin/facetrain", "train", "model=blazeface_nas", "data=demo", "steps=2", **installed)
    (run,) = Path("output").iterdir()
    assert read_metrics(run)["training"]["steps"] == 2
