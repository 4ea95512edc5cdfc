"""Which input each file in the output directory was made from, so that a job replaces only its own results."""

import hashlib
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import name_write_errors, write_file
from facetrain.core.listing import walk_directory
from facetrain.media.jobs.inputs import MANIFEST_NAME, Input
from facetrain.media.jobs.options import ALIGNED, CROPS, RECORDS_NAME
from facetrain.media.jobs.records import Record
from facetrain.storage.output_directory import create_archive_directory

log = logging.getLogger(__name__)

LOCK_NAME = ".facetrain-job.lock"
PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32,}\.part")  # as `open_atomic` names its files
CROP_NAME = re.compile(r"(.+?)(?:_\d{6,}|_track)?_\d+\.jpg")  # the input's name, and a frame and face index or track id
RECORDS_PREFIX = re.compile(rb'(\xef\xbb\xbf)?\s*(\{\s*"(path|blurred|faces)"\s*:|\Z)')  # also after `jq` or an editor


class ResultDirectory:
    """One of `drawn`, `crops`, `aligned` and `blurred`, with the manifest beside it.

    The manifest maps an input's case-folded name to its `source` (see `Input.signature`), the command-line `argument`
    that selected it, and the `fingerprint` of its results, which is None until their job ends.
    """

    def __init__(self, output_directory: Path, name: str) -> None:
        self.output_directory, self.name = output_directory, name
        self.manifest_path = output_directory / MANIFEST_NAME.format(name)
        self.files = self.list_files()
        self.entries = _read_manifest(self.manifest_path)
        if self.manifest_path.exists() and not self.entries:  # 0.3.1 marked the directory with an empty file
            self.entries = {key: {} for key in self.files}

    def list_files(self) -> dict[str, list[str]]:
        """Paths relative to the output directory, grouped by manifest key. Abandoned partial files are deleted."""
        root, files = self.output_directory / self.name, defaultdict(list)
        for name in walk_directory(root, include_hidden=True) if root.is_dir() else ():
            if PARTIAL_NAME.fullmatch(name.rpartition("/")[2]):
                (root / name).unlink()
            elif self.name not in (CROPS, ALIGNED):
                files[name.casefold()].append(f"{self.name}/{name}")
            elif match := CROP_NAME.fullmatch(name):
                files[match[1].casefold()].append(f"{self.name}/{name}")
        return dict(files)

    def classify_files(self, inputs: dict[str, Input]) -> tuple[dict[str, Input], list[str]]:
        """The files that a job on `inputs` repeats, each with its input, and the files that it must archive."""
        repeated, displaced = dict[str, Input](), []
        arguments = {job_input.argument for job_input in inputs.values()}
        for key, names in self.files.items():
            entry, job_input = self.entries.get(key), inputs.get(key)
            if job_input is None:
                if entry and entry["argument"] in arguments:  # its input has left a directory that is processed again
                    displaced += names
            elif entry is None:
                raise _make_conflict_error(self.output_directory / names[0])
            elif entry.get("source") == job_input.signature and entry["fingerprint"] == self._get_fingerprint(key):
                repeated |= dict.fromkeys(names, job_input)
            else:
                displaced += names
        return repeated, displaced

    def write_manifest(self, inputs: dict[str, Input], is_finished: bool) -> None:
        if is_finished:
            self.files = self.list_files()
        for key, job_input in inputs.items():
            fingerprint = self._get_fingerprint(key) if is_finished else None
            self.entries[key] = {
                "source": job_input.signature,
                "argument": job_input.argument,
                "fingerprint": fingerprint,
            }
        entries = {key: entry for key, entry in self.entries.items() if key in inputs or key in self.files}
        write_file(self.manifest_path, json.dumps(entries))

    def _get_fingerprint(self, key: str) -> str:
        return _compute_fingerprint(self.output_directory, self.files.get(key, ()))


class JobOutput:
    """The output directory during one job. Use `open_job_output`.

    Attributes:
        archive_directory: Where the files that conflict with this job's results have been moved, if there were any.
    """

    def __init__(self, path: Path, directory_names: Sequence[str], inputs: Sequence[Input]) -> None:
        self.path = path
        self.archive_directory: Path | None = None
        readable_inputs = [job_input for job_input in inputs if job_input.signature and job_input.kind != "unsupported"]
        self.inputs = {job_input.name.casefold(): job_input for job_input in readable_inputs}
        self.directories = [ResultDirectory(path, name) for name in directory_names]
        self.scope = {
            "sources": [job_input.signature for job_input in readable_inputs],
            "directories": [*directory_names],
        }
        self.stale_files: dict[str, Input] = {}
        self.failed_paths: set[str] = set()

    def prepare(self) -> None:
        """Archive conflicting results, and reserve the output names. A foreign file raises before any file moves."""
        displaced = []
        for directory in self.directories:
            repeated, directory_displaced = directory.classify_files(self.inputs)
            self.stale_files |= repeated if directory.name in (CROPS, ALIGNED) else {}
            displaced += directory_displaced
        if os.path.lexists(self.path / RECORDS_NAME) and (not self._repeats_last_job() or displaced):
            displaced.append(RECORDS_NAME)
        if displaced:
            self._archive_files(displaced)
        for directory in self.directories:
            directory.write_manifest(self.inputs, is_finished=False)
        for path in self.path.glob(".*.part"):
            if PARTIAL_NAME.fullmatch(path.name):
                path.unlink()

    def register_record(self, record: Record) -> None:
        """Mark the files that `record` refers to as current."""
        if "error" in record:
            self.failed_paths.add(record["path"])
        for face in record.get("faces", ()):
            for key in ("crop", "aligned"):
                self.stale_files.pop(face.get(key), None)

    def finish(self) -> None:
        """Delete the crops of the previous run that this one did not write again."""
        for name, job_input in self.stale_files.items():
            if str(job_input.source) not in self.failed_paths:
                (self.path / name).unlink(missing_ok=True)
        fingerprint = _compute_fingerprint(self.path, [RECORDS_NAME])
        write_file(
            self.path / MANIFEST_NAME.format(RECORDS_NAME), json.dumps(self.scope | {"fingerprint": fingerprint})
        )

    def _repeats_last_job(self) -> bool:
        """Whether the `detections.jsonl` that exists is unedited, and this job covers its inputs and its outputs."""
        last_job = _read_manifest(self.path / MANIFEST_NAME.format(RECORDS_NAME))
        if last_job.get("fingerprint") == _compute_fingerprint(self.path, [RECORDS_NAME]):
            return all(set(last_job[key]) <= set(values) for key, values in self.scope.items())
        with (self.path / RECORDS_NAME).open("rb") as file:
            if not RECORDS_PREFIX.match(file.read(64)):
                raise _make_conflict_error(self.path / RECORDS_NAME)
        return False

    def _archive_files(self, names: Iterable[str]) -> None:
        self.archive_directory = create_archive_directory(self.path)
        for name in names:
            with name_write_errors(target := self.archive_directory / name):
                target.parent.mkdir(parents=True, exist_ok=True)
                (self.path / name).rename(target)


@contextmanager
def open_job_output(path: Path, directory_names: Sequence[str], inputs: Sequence[Input]) -> Iterator[JobOutput]:
    """Lock the output directory `path` and prepare it for a job that writes into `directory_names`."""
    from filelock import FileLock, Timeout

    lock = FileLock(path / LOCK_NAME)
    with name_write_errors(path):
        path.mkdir(parents=True, exist_ok=True)
    try:
        held_lock = lock.acquire(blocking=False)
    except Timeout:
        log.warning("Waiting for the job that is writing to %s; another --output needs no wait", path)
        held_lock = lock.acquire()
    with held_lock:
        output = JobOutput(path, directory_names, inputs)
        output.prepare()
        try:
            yield output
            output.finish()
        finally:
            for directory in output.directories:
                with suppress(OSError):  # on a full disk the entries stay unfinished, and the next job archives them
                    directory.write_manifest(output.inputs, is_finished=True)


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}


def _compute_fingerprint(directory: Path, names: Iterable[str]) -> str:
    """A digest that changes when one of the files is edited, added or removed."""
    states = [(name, (status := (directory / name).lstat()).st_size, status.st_mtime_ns) for name in sorted(names)]
    return hashlib.sha256(json.dumps(states).encode()).hexdigest()[:16]


def _make_conflict_error(path: Path) -> FacetrainError:
    return FacetrainError(
        f"{path} would be overwritten, and `detect` did not write it; move it, or choose another --output"
    )
