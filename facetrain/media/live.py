"""Reading a live source: only the newest frame is kept, and a lost connection is reopened."""

import logging
import time
from collections.abc import Generator
from contextlib import ExitStack
from threading import Condition, Event, Thread

from facetrain.core.errors import FacetrainError
from facetrain.media.frame import Frame
from facetrain.media.sources import Stream
from facetrain.media.video_reader import VideoReader

log = logging.getLogger(__name__)

POLL_SECONDS, RETRY_SECONDS, JOIN_SECONDS = 0.1, 0.5, 1.0
FORMATS_WITHOUT_TIMESTAMPS = {"mpjpeg", "mjpeg", "jpeg_pipe"}  # FFmpeg assumes 25 frames per second for them


class LiveReceiver:
    """Decodes on a background thread, so that a slow consumer skips frames and never falls behind.

    Frame indices and times continue across connections, and times count from the first frame.

    Args:
        reader: The first connection. Once iteration has started, the background thread closes it.
        reconnect_timeout: The seconds after losing a connection within which frames must arrive again.
    """

    def __init__(self, reader: VideoReader, reconnect_timeout: float) -> None:
        self._first_reader, self._reconnect_timeout = reader, reconnect_timeout
        self._condition, self._closed = Condition(), Event()
        self._newest_frame: Frame | None = None
        self._error: Exception | None = None
        self._frame_count, self._last_pts, self._start_time, self._end_time = 0, -1, 0.0, 0.0

    def iterate_frames(self, stop: Event) -> Generator[Frame, None, None]:
        """Yield frames until `stop` is set. Raise `FacetrainError` if the source is lost."""
        thread = Thread(target=self._receive, args=[self._first_reader.detach()], daemon=True)
        thread.start()
        try:
            while not stop.is_set():
                with self._condition:
                    self._condition.wait_for(lambda: self._newest_frame or self._closed.is_set(), POLL_SECONDS)
                    frame, self._newest_frame, is_closed = self._newest_frame, None, self._closed.is_set()
                if frame:
                    yield frame
                elif self._error:
                    raise self._error
                elif is_closed:
                    return
        finally:
            self._closed.set()
            thread.join(JOIN_SECONDS)  # a stalled read ends by its own timeout

    def _receive(self, resources: ExitStack) -> None:
        try:
            self._receive_connections(resources)
        except Exception as error:  # raised again on the consumer's thread
            self._error = error
        with self._condition:
            self._closed.set()
            self._condition.notify()

    def _receive_connections(self, resources: ExitStack) -> None:
        source, reader, deadline = self._first_reader.source, self._first_reader, None
        assert isinstance(source, Stream)
        if source.kind == "stdin":
            return self._publish_frames(reader, resources)
        while True:
            frame_count, cause = self._frame_count, f"{source} closed the connection"
            try:
                if deadline is not None:
                    reader = VideoReader(source, live=True)
                    reader.size, resources = self._first_reader.size, reader.detach()
                self._publish_frames(reader, resources)
            except FacetrainError as error:
                cause = str(error).partition("; ")[0]
            if self._closed.is_set():
                return None
            if deadline is None or self._frame_count > frame_count:
                deadline = time.monotonic() + self._reconnect_timeout
                log.warning("%s; reconnecting for up to %g s", cause, self._reconnect_timeout)
            if time.monotonic() >= deadline:
                raise FacetrainError(
                    f"{cause}; no frame arrived within reconnect_timeout={self._reconnect_timeout:g} s"
                )
            if self._closed.wait(RETRY_SECONDS):
                return None

    def _publish_frames(self, reader: VideoReader, resources: ExitStack) -> None:
        time_base, time_offset = self._first_reader.time_base, None
        with resources:
            has_timestamps = reader.container.format.name not in FORMATS_WITHOUT_TIMESTAMPS
            for frame in reader:
                if self._closed.is_set():
                    return
                assert isinstance(frame, Frame)
                self._start_time = self._start_time or time.monotonic()
                if time_offset is None or not has_timestamps:
                    arrival_time = time.monotonic() - self._start_time
                    time_offset = max(arrival_time, self._end_time if has_timestamps else 0) - frame.time
                self._last_pts = max(self._last_pts + 1, round((frame.time + time_offset) / time_base))
                frame.stored.duration = round(frame.stored.duration * frame.stored.time_base / time_base)
                frame.stored.pts, frame.stored.time_base = self._last_pts, time_base
                self._end_time = frame.time + float(frame.stored.duration * time_base)
                frame.index, self._frame_count = self._frame_count, self._frame_count + 1
                with self._condition:
                    self._newest_frame = frame
                    self._condition.notify()
