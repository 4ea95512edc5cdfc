from pathlib import Path

import yaml
from support.training import SMALL_RUN

from facetrain.models.checkpoints import read_checkpoint
from facetrain.training.sweep import expand_sweep


def test_a_sweep_has_every_combination_and_splits_no_path_or_list():
    constants = ["data.root=a,b (1)", "~model.neck", "+model.mean=[1,2,3]"]
    assert expand_sweep(["seed=range(2)", *constants, "+tag=[a,b],'c,d'"]) == [
        [f"seed={seed}", *constants, f"+tag={tag}"] for seed in (0, 1) for tag in ("[a,b]", "'c,d'")
    ]


def test_each_job_has_its_directory_and_a_failed_job_stops_no_other(
    demo, command, run_failing_command, skip_finalization
):
    sweep = [
        "train",
        "-m",
        *SMALL_RUN,
        "data=demo",
        f"data.root={demo}",
        "steps=4",
        "validation.checks=1",
        "run_dir=all",
    ]
    assert "nonesuch" in run_failing_command(*sweep, "box_loss=diou,nonesuch") and not Path("all").exists()
    for loader in ("loader.cache_gb=1", "loader.cache_gb=2"):  # the second command resumes
        assert "1 of 2 jobs" in command(*sweep, loader, "optim.optimizer.lr=1e30,0.01", status=1).err.splitlines()[-1]
    directories = sorted(Path("all").iterdir())
    assert [path.name for path in directories] == ["0_optim.optimizer.lr-1e-30", "1_optim.optimizer.lr-0.01"]
    assert yaml.safe_load((directories[1] / "config.yaml").read_text())["optim"]["optimizer"]["lr"] == 0.01
    assert read_checkpoint(directories[1] / "last.ckpt")["budget"]["finished"]
    assert command(*sweep, "seed=1", "optim.optimizer.lr=1e30,0.01", status=1).err.count("another config") == 2
