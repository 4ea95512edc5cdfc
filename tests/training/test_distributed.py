"""Data-parallel training, with two real processes on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from support import two_ranks
from support.helpers import REPO, read_metrics

from facetrain.models.checkpoints import read_checkpoint

OVERRIDES = [
    "model=kestrel",
    "model.backbone.depths=[1,0,0]",
    "augment.batches=[{side:96,images:6}]",
    "augment.crops_per_image=2",
    "data=demo",
]
LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def run_torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    process = subprocess.run(
        [*launcher, f"--master_port={find_free_port()}", *arguments],
        env=os.environ | LOOPBACK_ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0 and "deprecated" not in process.stderr, process.stderr
    return process.stdout


@contextmanager
def start_slurm_tasks(*arguments):
    """Start two tasks on two nodes, with the variables that SLURM's srun sets."""
    environment = os.environ | LOOPBACK_ENVIRONMENT | {"MASTER_PORT": find_free_port(), "SLURM_NODELIST": "127.0.0.1"}
    environment |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "faces", "SLURM_LOCALID": "0", "SLURM_NTASKS_PER_NODE": "1"}
    environment |= dict.fromkeys(("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_NNODES"), "2")
    tasks = [
        subprocess.Popen(
            [sys.executable, *arguments],
            env=environment | {"SLURM_PROCID": rank, "SLURM_NODEID": rank},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in "01"
    ]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.kill()
            task.wait()


def test_two_processes_have_the_gradients_of_one_with_twice_the_batch():
    run_torchrun(REPO / "tests/support/two_ranks.py")
    expected = two_ranks.compute_gradients(two_ranks.Loss())
    for rank in "01":
        torch.testing.assert_close(torch.load(f"{rank}.pt"), expected, rtol=1e-3, atol=1e-4)


def test_processes_stop_together_resume_and_score_each_image_once(demo, command):
    overrides = [*OVERRIDES, f"data.root={demo}", "trainer=ddp", "budget=12s", "save_every=0.2s", "validation.share=1"]
    with start_slurm_tasks(REPO / "train.py", *overrides, "validation.checks=1") as tasks:
        while tasks[0].poll() is None and not any(
            read_checkpoint(path)["budget"]["step"] for path in Path().glob("*/*/last.ckpt")
        ):
            time.sleep(0.2)
        tasks[1].send_signal(signal.SIGTERM)  # not the main process
        outputs = [task.communicate(timeout=120)[0] for task in tasks]
    assert [task.returncode for task in tasks] == [143, 143], outputs
    assert "2 x cpu" in outputs[0] and "Training" not in outputs[1]
    (run,) = Path("output").iterdir()
    stop_step = read_checkpoint(run / "last.ckpt")["budget"]["step"]

    assert run_torchrun("-m", "facetrain", "train", f"resume={run}").count("The run is in") == 1
    summary = read_metrics(run)["training"]
    assert summary["steps"] > stop_step and summary["check_images"] == 40
    (validation,) = read_checkpoint(run / "last.ckpt")["callbacks"]["progress"]["checks"]
    command("eval", "-w", run / "last.ckpt", "-d", demo)
    assert 0 < validation["demo_ap"] == pytest.approx(read_metrics("output/pred")["demo_ap"], abs=1e-4)
