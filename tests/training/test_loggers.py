"""TensorBoard, and the real wandb client with a loopback server as its API."""

import base64
import csv
import json
import os
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support.helpers import read_metrics
from support.training import SMALL_RUN, stub_export

from facetrain import FacetrainError
from facetrain.training.loggers import check_logger

VALID_KEY, REVOKED_KEY = "a" * 40, "b" * 40
NODE = {"_target_": "lightning.pytorch.loggers.WandbLogger", "offline": False}


class ViewerHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        is_valid = self.headers["Authorization"] == f"Basic {base64.b64encode(f'api:{VALID_KEY}'.encode()).decode()}"
        self.send_response(200 if is_valid else 401)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        viewer = {"id": "1", "entity": "team", "username": "user", "teams": {"edges": []}}
        self.wfile.write(json.dumps({"data": {"viewer": viewer if is_valid else None}}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Isolate wandb from the user's settings, and yield the loopback server's `host:port`."""
    for name in [name for name in os.environ if name.startswith("WANDB_") or name == "NETRC"]:
        monkeypatch.delenv(name)
    for name in ("HOME", "USERPROFILE", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    with ThreadingHTTPServer(("127.0.0.1", 0), ViewerHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        yield f"127.0.0.1:{server.server_port}"
        wandb.teardown()
        server.shutdown()


def test_a_netrc_file_for_another_host_is_not_a_sign_in(host, run_failing_command):
    Path(".netrc").write_text(f"machine git.invalid login user password {VALID_KEY}\n")
    assert "has no API key; run `wandb login" in run_failing_command("train", "logger=wandb")


def test_a_revoked_key_is_rejected(host, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", REVOKED_KEY)
    with pytest.raises(FacetrainError, match="cannot sign in"):
        check_logger(NODE)


def test_a_key_in_the_windows_netrc_file_is_accepted(host):
    import wandb

    Path("_netrc").write_text(f"machine {host} login user password {VALID_KEY}\n")
    check_logger(NODE)
    assert wandb.setup().settings.api_key == VALID_KEY


def test_offline_mode_in_the_settings_file_needs_no_key(host):
    import wandb

    Path("settings").write_text("[default]\nmode = offline\n")
    check_logger(NODE)
    assert wandb.setup().settings.api_key is None


@pytest.fixture
def train_with(demo, command, monkeypatch):
    stub_export(monkeypatch)
    overrides = [*SMALL_RUN, "data=demo", f"data.root={demo}", "steps=21", "run_dir=run", "validation.checks=1"]
    return partial(command, "train", *overrides)


def test_wandb_gets_the_config_the_curves_and_sample_predictions(host, train_with):
    train_with("logger=wandb", "logger.offline=true")
    (record,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert all(text in record.read_bytes() for text in (b"BlazeNet", b"losses/box", b"checks/demo_ap"))
    image_kinds = [path.name.partition("_")[0] for path in record.parent.rglob("*.png")]
    assert (image_kinds.count("detections"), image_kinds.count("curves")) == (4, 3)
    assert "losses/box" in Path("run/logs/version_0/metrics.csv").read_text()


def test_tensorboard_gets_the_config_the_curves_and_sample_predictions(train_with):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train_with("logger=tensorboard")
    events = EventAccumulator("run/tensorboard").Reload()
    with Path("run/logs/version_0/metrics.csv").open() as file:
        expected = {int(row["step"]): float(row["losses/box"]) for row in csv.DictReader(file) if row["losses/box"]}
    assert list(expected) == [1, 20]
    assert {event.step: event.value for event in events.Scalars("losses/box")} == pytest.approx(expected)
    assert [event.step for event in events.Scalars("checks/demo_ap")] == [21]
    assert events.Scalars("final/demo_ap")[0].value == pytest.approx(read_metrics("run")["demo_ap"])
    assert events.Tags()["images"] == [f"detections/{index}" for index in range(4)]
    assert b"BlazeNet" in events.Tensors("config/text_summary")[0].tensor_proto.string_val[0]
