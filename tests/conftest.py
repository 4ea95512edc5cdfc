"""Fixtures. No test reaches the network: every download goes to a server on loopback."""

import gc
import os
import shutil
import socket
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from filelock import FileLock

from facetrain.cli import main

gc.set_threshold(50_000)  # at the default, collection takes a tenth of importing torch and tracing a network


@pytest.fixture(scope="session", autouse=True)
def offline(tmp_path_factory):
    """A cache of the tests' own, and a mirror that refuses: a loopback port that is held but not listened on."""
    with pytest.MonkeyPatch.context() as patch, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        patch.setenv("FACETRAIN_MIRROR", f"http://127.0.0.1:{closed.getsockname()[1]}")
        patch.setenv("FACETRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("no_proxy", "127.0.0.1")
        patch.delenv("FACETRAIN_ALLOW", raising=False)
        yield


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    """Run in an empty directory, without access to data in the checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("facetrain.datasets.public.archives.CHECKOUT", tmp_path / "checkout")


@pytest.fixture(scope="session")
def data():
    if "FACETRAIN_TEST_DATA" not in os.environ:
        pytest.skip("FACETRAIN_TEST_DATA is not set")
    return Path(os.environ["FACETRAIN_TEST_DATA"])


@pytest.fixture(scope="session")
def mini(data):
    return data / "mini" / "wider_face"


@pytest.fixture(scope="session")
def golden(data, tmp_path_factory):
    """The golden predictions, and under `labels/` the labels of the full sets."""
    directory = tmp_path_factory.mktemp("golden")
    for name, target in (("golden.tar.xz", directory), ("annotations.tar.xz", directory / "labels")):
        with tarfile.open(data / name) as archive:
            archive.extractall(target, filter="data")
    return directory


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FACETRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def mirror(tmp_path, monkeypatch, cache):
    """Serves its `directory` and records `requested_names`. A file in `truncated_names` ends halfway."""

    class Handler(SimpleHTTPRequestHandler):
        def copyfile(self, source, target):
            content = source.read()
            target.write(content[: len(content) // 2] if self.path[1:] in server.truncated_names else content)

        def log_request(self, *_):
            server.requested_names.append(self.path[1:])

        def log_message(self, *_):
            pass

    directory = tmp_path / "served"
    directory.mkdir()
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory))
    server.directory, server.requested_names, server.truncated_names = directory, [], set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("FACETRAIN_MIRROR", f"http://127.0.0.1:{server.server_port}")
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def command(capsys):
    """Run `facetrain ...` in this process, check its status, and return what it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert exit_info.value.code == status, printed.err
        return printed

    return run


@pytest.fixture
def run_failing_command(command):
    """Run a command that must fail with one line, and return that line."""

    def run(*arguments, status=1):
        (line,) = command(*arguments, status=status).err.splitlines()
        assert line.startswith("error: ")
        return line

    return run


@pytest.fixture
def skip_finalization(monkeypatch):
    """Skip the export and the final scoring, which are slow and tested elsewhere."""
    monkeypatch.setattr("facetrain.training.network.procedure.finalize_run", lambda *_: None)


@pytest.fixture(scope="session")
def build_once(tmp_path_factory, worker_id):
    """Return a function that calls `build(directory)` once for all xdist workers, and returns that directory."""
    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = (base_directory if worker_id == "master" else base_directory.parent) / "shared"
    shared_directory.mkdir(exist_ok=True)

    def get_directory(name, build):
        directory, marker_path = shared_directory / name, shared_directory / f"{name}.done"
        with FileLock(shared_directory / f"{name}.lock"):
            if not marker_path.exists():
                shutil.rmtree(directory, ignore_errors=True)  # the remains of a build that failed
                build(directory)
                marker_path.touch()
        return directory

    return get_directory


@pytest.fixture(scope="session")
def demo(build_once):
    from facetrain.datasets.public.demo import write_demo

    return build_once("demo", write_demo)


@pytest.fixture(scope="session")
def trained_run_directory(demo, build_once):
    """A finished run of BlazeFace that has learned the demo scenes."""
    from facetrain.configuration.compose import compose_config
    from facetrain.training.run import start_run

    overrides = ["data=demo", f"data.root={demo}", "steps=250", "augment.batches=[{side:128,images:12}]"]
    return build_once("run", lambda directory: start_run(compose_config([*overrides, f"run_dir={directory}"])))
