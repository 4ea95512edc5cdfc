"""Retries and resumption, against a loopback server that implements RFC 9110's byte ranges."""

import hashlib
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from facetrain import FacetrainError
from facetrain.core.download import Remote, download_file
from facetrain.datasets.public.archives import ArchiveStore

CONTENT = random.Random(0).randbytes(10_000)
CHECKSUMS = (f"sha256:{hashlib.sha256(CONTENT).hexdigest()}",)
PARTIAL_PATH = Path(".a.zip.download")


class RangeHandler(BaseHTTPRequestHandler):
    """Applies the next of `server.faults`: an HTTP status, or "stall" or "close" after 1,000 bytes."""

    def do_GET(self):
        offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        self.server.offsets.append(offset)
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int) or offset >= len(CONTENT):
            self.send_error(fault or 416)
            return
        self.send_response(206 if offset else 200)
        self.send_header("Content-Length", len(CONTENT) - offset)
        if offset:
            self.send_header("Content-Range", f"bytes {offset}-{len(CONTENT) - 1}/{len(CONTENT)}")
        self.end_headers()
        self.wfile.write(CONTENT[offset : offset + 1000 if fault else None])
        if fault == "stall":
            self.rfile.read()  # until the client disconnects

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), RangeHandler) as server:
        server.faults, server.offsets = [], []
        server.remote = Remote("a.zip", (f"http://127.0.0.1:{server.server_port}/a.zip",), CHECKSUMS)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.delenv("FACETRAIN_MIRROR")
        monkeypatch.setattr("facetrain.core.download.RETRY_DELAYS", (0, 0))
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("faults", "expected_offsets"),
    [
        (["stall"], [0, 1000]),
        ([503, 429], [0, 0, 0]),
        (["close"] * 5, [0, 1000, 2000, 3000, 4000, 5000]),  # progress resets the retry count
    ],
)
def test_a_transient_failure_is_retried_from_the_received_offset(faults, expected_offsets, server, monkeypatch):
    if "stall" in faults:
        monkeypatch.setattr("facetrain.core.download.TIMEOUT", 0.5)
    server.faults = faults
    assert download_file(server.remote, Path()).read_bytes() == CONTENT
    assert server.offsets == expected_offsets and list(Path().iterdir()) == [Path("a.zip")]


def test_a_later_call_resumes_after_the_retries_are_exhausted(server):
    server.faults = ["close", 503, 503]
    with pytest.raises(FacetrainError, match=r"503.*repeat the command to resume"):
        download_file(server.remote, Path())
    assert download_file(server.remote, Path()).read_bytes() == CONTENT
    assert server.offsets == [0, 1000, 1000, 1000]


@pytest.mark.parametrize(
    ("partial_content", "expected_offsets"),
    [(CONTENT, [10_000]), (b"x" * 500, [500, 0]), (b"x" * 20_000, [20_000, 0])],
    ids=["complete", "other file", "longer file"],
)
def test_a_partial_file_is_kept_only_if_the_checksum_matches(partial_content, expected_offsets, server):
    PARTIAL_PATH.write_bytes(partial_content)
    assert download_file(server.remote, Path()).read_bytes() == CONTENT
    assert server.offsets == expected_offsets


def test_a_missing_file_falls_through_to_the_next_url_without_a_retry(server, monkeypatch):
    monkeypatch.setattr("time.sleep", pytest.fail)
    server.faults = [404]
    assert download_file(Remote("a.zip", server.remote.urls * 2, CHECKSUMS), Path()).read_bytes() == CONTENT


def test_an_unreachable_host_is_not_retried(monkeypatch):
    monkeypatch.setattr("time.sleep", pytest.fail)
    with pytest.raises(FacetrainError, match="refused"):
        download_file(Remote("a.zip", ()), Path())  # the tests' default mirror refuses connections


def test_a_full_disk_names_the_file_and_keeps_the_received_bytes(server, monkeypatch):
    def raise_no_space(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(FacetrainError, match=r"cannot write a\.zip: No space left"):
        patch.setattr("os.fsync", raise_no_space)
        download_file(server.remote, Path())
    monkeypatch.setattr("zipfile.ZipFile", raise_no_space)
    for _ in range(2):
        with pytest.raises(FacetrainError, match=r"cannot write .*images: No space left"):
            ArchiveStore("set", {"images": server.remote}, ".", True, "").ensure_extracted("images")
    assert server.offsets == [0, 10_000]
