"""Running a job. An input that fails is reported, and the others are processed."""

import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any

from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import write_file
from facetrain.core.image_formats import UnsupportedFormatError
from facetrain.core.parallel import thread_map
from facetrain.inference.backend_detector import BackendDetector
from facetrain.media.jobs.images import process_image
from facetrain.media.jobs.inputs import Input, find_inputs
from facetrain.media.jobs.job import Job, open_output
from facetrain.media.jobs.labels import Labels
from facetrain.media.jobs.manifest import open_job_output
from facetrain.media.jobs.options import CONTACT_SHEET_NAME, RECORDS_NAME, JobOptions
from facetrain.media.jobs.records import Record
from facetrain.media.jobs.summary import JobSummary
from facetrain.media.sources import Source
from facetrain.storage.output_directory import OutputDirectory

log = logging.getLogger(__name__)


def detect_files(
    detector: BackendDetector | None, paths: Source | Sequence[Source], output: str | os.PathLike[str], **options: Any
) -> JobSummary:
    """Run `facetrain detect` on files, directories, patterns and streams, and write `output/detections.jsonl`.

    Args:
        detector: Unused, and may be None, if `labels` is given.
        options: The fields of `JobOptions`, such as `blur=True`.
    """
    output_directory, job_options = Path(output).expanduser(), JobOptions(**options)
    sources = [paths] if isinstance(paths, str | int | os.PathLike) else paths
    return run_job(
        detector, find_inputs(sources, output_directory, job_options.directory_names), output_directory, job_options
    )


def run_job(
    detector: BackendDetector | None, inputs: Sequence[Input], output_directory: Path, options: JobOptions
) -> JobSummary:
    face_source = detector if options.labels is None else _read_labels(Path(options.labels).expanduser(), inputs)
    if face_source is None:
        raise FacetrainError("detector is None and labels is not given; pass facetrain.load(), or labels=PATH")
    job, has_stream = Job(face_source, output_directory, options), any(job_input.is_stream for job_input in inputs)
    sheet_output = OutputDirectory(output_directory, "detect", [CONTACT_SHEET_NAME]) if job.contact_sheet else None
    with (
        open_job_output(output_directory, options.directory_names, inputs) as output,
        open_output(output_directory / RECORDS_NAME, in_place=has_stream) as file,
        closing(_process_inputs(job, inputs)) as records,
    ):
        summary = JobSummary(archive_directory=output.archive_directory)
        if output.archive_directory:
            log.info("Moved conflicting earlier results to %s", output.archive_directory)
        for record in _show_progress(records, inputs):
            if "error" in record:
                log.warning("%s", record["error"])
            summary.count_record(record)
            output.register_record(record)
            file.write(json.dumps(record).encode() + b"\n")
            if has_stream:  # for a reader such as `tail -f`
                file.flush()
    if job.contact_sheet and sheet_output:
        with sheet_output.stage_files() as staging_directory:
            write_file(staging_directory / CONTACT_SHEET_NAME, job.contact_sheet.render_html())
    for loss, paths in summary.lost.items():
        others = f" and {len(paths) - 1} more files" if paths[1:] else ""
        log.warning("Not kept in the copies of %s%s: %s", paths[0], others, loss)
    summary.is_interrupted = job.stop.is_set()
    return summary


def _read_labels(path: Path, inputs: Sequence[Input]) -> Labels:
    if streams := [job_input.source for job_input in inputs if job_input.is_stream]:
        raise FacetrainError(f"--labels applies to files, and {streams[0]} is a stream; save it to a file first")
    return Labels(path, [Path(str(job_input.source)) for job_input in inputs if job_input.kind == "image"])


def _process_inputs(job: Job, inputs: Sequence[Input]) -> Generator[Record, None, None]:
    for is_video, group in groupby(inputs, lambda job_input: job_input.is_video):
        if not is_video:
            workers = job.workers + (job.workers > 1)  # a spare thread uses the core of one that waits for the GIL
            for records in thread_map(lambda job_input: _process_image_input(job, job_input), group, workers):
                yield from records
            continue
        from facetrain.media.jobs.videos import VideoPipeline  # PyAV is slow to import

        for job_input in group:
            try:
                with _stop_on_signal(job.stop) if job_input.is_stream else nullcontext():
                    yield from VideoPipeline(job, job_input.source, job_input.name)
            except FacetrainError as error:
                yield _create_error_record(job_input, error)
            if job.stop.is_set():
                return


def _process_image_input(job: Job, job_input: Input) -> list[Record]:
    assert isinstance(job_input.source, Path)
    try:
        if job_input.kind == "unsupported":
            raise UnsupportedFormatError(job_input.source)
        return process_image(job, job_input.source, job_input.name)
    except FacetrainError as error:
        return [_create_error_record(job_input, error)]


def _create_error_record(job_input: Input, error: FacetrainError) -> Record:
    record = {"path": str(job_input.source), "error": str(error)}
    return record | ({"unsupported": True} if isinstance(error, UnsupportedFormatError) else {})


@contextmanager
def _stop_on_signal(stop: threading.Event) -> Iterator[None]:
    """The first SIGINT or SIGTERM sets `stop`. A second one has its usual effect."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main_thread}

    def restore_handlers() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def request_stop(*_: object) -> None:
        restore_handlers()
        stop.set()

    for number in handlers:
        signal.signal(number, request_stop)
    try:
        yield
    finally:
        restore_handlers()


def _show_progress(records: Iterable[Record], inputs: Sequence[Input]) -> Iterator[Record]:
    """A bar on a terminal; in a log, a line every 30 seconds."""
    if len(inputs) == 1 and not inputs[0].is_video:
        yield from records
        return
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 30
    with tqdm(
        total=len(inputs), unit="file", leave=False, delay=interval, mininterval=interval, maxinterval=60, miniters=0
    ) as bar:
        for record in records:
            index = record.get("frame", 0)
            bar.set_postfix_str(f"frame {index}, at {record['time']:.0f} s" if "time" in record else "", refresh=False)
            bar.update(index == 0 and bar.n < len(inputs))
            yield record
