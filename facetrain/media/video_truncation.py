"""Detecting a truncated video file. FFmpeg reads such a file to its end without an error."""

import re
import uuid
from fractions import Fraction
from pathlib import Path

import av

from facetrain.core.errors import FacetrainError
from facetrain.media.sources import Stream

TOLERANCE_SECONDS = 0.5  # by which the frames may end before the file says that they do
TAIL_FRAME_COUNT = 8  # decoders reorder and delay frames, so damage at the end of a file shows in any of the last ones
ASF_FILE_PROPERTIES = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
TS_SYNC_BYTE, TS_PACKET_SIZES = 0x47, (188, 204)  # from the sync byte on; M2TS puts its timestamp before that


class TruncationCheck:
    """Takes a file's packets and frames in order, and compares their end with what the file states."""

    def __init__(
        self,
        source: Path | Stream,
        container: av.container.InputContainer,
        stream: av.VideoStream,
        frame_rate: Fraction,
    ) -> None:
        self.source, self.container, self.stream = source, container, stream
        self.tolerance = max(TOLERANCE_SECONDS, 2 / float(frame_rate))
        self.frame_count, self.video_end, self.container_end = 0, 0.0, 0.0  # the ends are in seconds
        self.last_damaged_frame: int | None = None

    def add_packet(self, packet: av.Packet) -> None:
        if packet.pts is not None:
            self.container_end = max(
                self.container_end, float((packet.pts + (packet.duration or 0)) * packet.time_base)
            )
        if packet.is_corrupt:
            self.last_damaged_frame = self.frame_count

    def add_frame(self, frame: av.VideoFrame) -> None:
        self.video_end = float(((frame.pts or 0) + frame.duration) * frame.time_base)
        if frame.is_corrupt or frame.decode_error_flags:
            self.last_damaged_frame = self.frame_count
        self.frame_count += 1

    def raise_if_truncated(self) -> None:
        is_tail_damaged = (
            self.last_damaged_frame is not None and self.frame_count - self.last_damaged_frame <= TAIL_FRAME_COUNT
        )
        if (
            not self.frame_count
            or is_tail_damaged
            or self._compute_missing_seconds() > self.tolerance
            or self._lacks_bytes()
        ):
            raise FacetrainError(
                f"{self.source} is truncated: it ends after {self.frame_count} frames; copy or record it again"
            )

    def _compute_missing_seconds(self) -> float:
        container, stream = self.container, self.stream
        if match := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):  # Matroska's tag
            return 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3]) - self.video_end
        if container.duration_estimation_method != "stream":  # FFmpeg derived the duration from the data that is there
            return 0
        # FFmpeg scales an AVI's duration by the part of the file that exists, but not its frame count.
        duration = stream.frames if container.format.name == "avi" else stream.duration
        if duration and container.format.name != "asf":  # whose streams all have the container's duration
            return float(((stream.start_time or 0) + duration) * stream.time_base) - self.video_end
        return (container.duration or 0) / av.time_base - max(self.container_end, self.video_end)

    def _lacks_bytes(self) -> bool:
        if not isinstance(self.source, Path):
            return False
        size = self.source.stat().st_size
        with self.source.open("rb") as file:
            if self.container.format.name == "asf":
                properties = file.read(1 << 16).partition(ASF_FILE_PROPERTIES)[2]
                is_broadcast = int.from_bytes(properties[72:76], "little") & 1  # then the stated size is invalid
                return not is_broadcast and size < int.from_bytes(properties[24:32], "little")
            if self.container.format.name == "mpegts":
                file.seek(max(0, size - max(TS_PACKET_SIZES)))
                tail = file.read().rjust(max(TS_PACKET_SIZES))
                return all(tail[-packet_size] != TS_SYNC_BYTE for packet_size in TS_PACKET_SIZES)
        return False
