"""Running a detector and a tracker over the frames of a video."""

from collections.abc import Generator, Iterable, Iterator
from itertools import batched, chain, islice
from typing import NamedTuple

from facetrain.core.boxes import compute_box_sizes
from facetrain.core.detections import Detections
from facetrain.core.parallel import thread_map
from facetrain.inference.backend_detector import BackendDetector
from facetrain.media.frame import Frame
from facetrain.media.region_search import detect_in_regions, find_search_regions, interpolate_boxes
from facetrain.media.video_reader import VideoReader
from facetrain.tracking.tracker import Tracker

MAX_INTERVAL_FRAMES, MAX_SEGMENT_WORKERS = 8, 8  # they bound the number of frames in memory
MAX_LOW_SCORE_SIZE = 256  # pixels; a larger box below the threshold is mostly background, and is costly to search


class FrameTask(NamedTuple):
    """A frame at `fraction` of the way between two keyframes, which have the detections `start` and `end`."""

    frame: Frame
    start: Detections
    end: Detections
    fraction: float


def detect_frames(
    detector: BackendDetector, frames: Iterable[Frame], reader: VideoReader, tracker: Tracker | None, interval: float
) -> Generator[tuple[Frame, Detections], None, None]:
    """Yield each frame with its detections, down to the `min_score` of `tracker` if there is one.

    With a tracker, only one frame per `interval` seconds is searched in full. The frames between two such keyframes
    are searched around their interpolated detections. For a live source, nothing is computed ahead.
    """
    workers, threshold = 1 if reader.is_live else detector.workers, detector.threshold
    if tracker:
        detector = detector.at_threshold(tracker.min_score)
    frame_count = min(MAX_INTERVAL_FRAMES, round(interval * reader.frame_rate))
    # With any other `size`, the scale of a region would differ from that of the frame.
    if not tracker or reader.is_live or frame_count <= 1 or detector.protocol["size"] not in ("auto", "native"):
        return thread_map(lambda frame: (frame, detector.detect(frame.to_rgb())), frames, workers)
    tasks = _plan_tasks(detector, iter(frames), frame_count, workers)
    return thread_map(lambda task: (task.frame, _run_task(detector, task, threshold)), tasks, workers)


def select_faces(frame: Frame, detections: Detections, tracker: Tracker | None, threshold: float) -> Detections:
    """The detections to report for the next frame of a video."""
    if tracker is None:
        return detections[detections.scores >= threshold]
    return tracker.update(detections, frame.time).clip_to_image(*frame.size)


def _plan_tasks(
    detector: BackendDetector, frames: Iterator[Frame], frame_count: int, workers: int
) -> Iterator[FrameTask]:
    """Split `frames` into segments that end in a keyframe, and search the keyframes."""
    segments = chain(batched(islice(frames, 1), 1), batched(frames, frame_count))
    results = thread_map(
        lambda segment: (segment, detector.detect(segment[-1].to_rgb())), segments, min(workers, MAX_SEGMENT_WORKERS)
    )
    previous = Detections.empty()
    for segment, current in results:
        yield from (FrameTask(frame, previous, current, index / len(segment)) for index, frame in enumerate(segment, 1))
        previous = current


def _run_task(detector: BackendDetector, task: FrameTask, threshold: float) -> Detections:
    if task.fraction == 1:
        return task.end
    image, keyframes = task.frame.to_rgb(), (task.start, task.end)
    start_boxes, end_boxes = (
        faces.boxes[(faces.scores >= threshold) | (compute_box_sizes(faces.boxes).max(axis=1) <= MAX_LOW_SCORE_SIZE)]
        for faces in keyframes
    )
    regions = find_search_regions(interpolate_boxes(start_boxes, end_boxes, task.fraction), *task.frame.size)
    detections = detect_in_regions(detector, image, regions) if len(regions) else task.end[:0]
    if len(detections) < min((faces.scores >= threshold).sum() for faces in keyframes):
        return detector.detect(image)  # a face may have moved outside the regions
    return detections
