"""Iterating over the frames of any video source with their faces."""

from collections.abc import Generator
from contextlib import ExitStack, closing
from threading import Event
from typing import Any

import numpy as np

from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.inference.backend_detector import BackendDetector
from facetrain.media.sources import Source, parse_source
from facetrain.tracking.tracker import Tracker

SEARCH_INTERVAL, RECONNECT_TIMEOUT = 0.2, 60.0  # seconds


class FrameArray(np.ndarray):
    """An RGB uint8 `[H, W, 3]` array with its position in the video.

    Attributes:
        index: The number of earlier frames, dropped ones included.
        time: In seconds.
    """

    index: int
    time: float

    def __array_wrap__(self, array: np.ndarray, context: object = None, return_scalar: bool = False) -> Any:
        """The results of computations are plain arrays and scalars."""
        return array[()] if return_scalar else array


def detect_stream(
    detector: BackendDetector,
    source: Source,
    *,
    track: bool = False,
    search_interval: float = SEARCH_INTERVAL,
    live: bool | None = None,
    reconnect_timeout: float = RECONNECT_TIMEOUT,
) -> Generator[tuple[FrameArray, Detections], None, None]:
    """Yield each frame of `source` with its faces. Closing the generator releases the source.

    Args:
        source: A video file, a camera index, an RTSP or HTTP URL, or "-" for standard input.
        track: Give `track_ids` and smoothed boxes.
        search_interval: With `track`, the seconds between frames that are searched in full; 0 for every frame.
        live: Whether a stream drops late frames and reconnects. Default: if it is a camera or a URL without a length.
        reconnect_timeout: The seconds for which a lost live source is retried before `FacetrainError` is raised.
    """
    # PyAV is slow to import.
    from facetrain.media.frame import Frame
    from facetrain.media.live import LiveReceiver
    from facetrain.media.video_reader import VideoReader
    from facetrain.media.video_search import detect_frames, select_faces

    validate_stream_options(search_interval, reconnect_timeout)
    tracker = Tracker(detector.threshold) if track else None
    with ExitStack() as stack:
        reader = stack.enter_context(closing(VideoReader(parse_source(source), live, mute=True)))
        if reader.is_live:
            frames = LiveReceiver(reader, reconnect_timeout).iterate_frames(Event())
        else:
            frames = (item for item in reader if isinstance(item, Frame))
        results = detect_frames(detector, stack.enter_context(closing(frames)), reader, tracker, search_interval)
        for frame, detections in stack.enter_context(closing(results)):
            image = frame.to_rgb().view(FrameArray)
            image.index, image.time = frame.index, frame.time
            yield image, select_faces(frame, detections, tracker, detector.threshold)


def validate_stream_options(search_interval: float, reconnect_timeout: float) -> None:
    if not 0 <= search_interval <= 1:
        raise FacetrainError(f"search_interval must be in [0, 1] seconds, got {search_interval}")
    if not reconnect_timeout >= 0:
        raise FacetrainError(f"reconnect_timeout must be >= 0 seconds, got {reconnect_timeout}")
