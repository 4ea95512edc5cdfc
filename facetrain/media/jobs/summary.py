"""Counting the results of a job."""

from dataclasses import dataclass, field
from pathlib import Path

from facetrain.media.jobs.records import Record


@dataclass
class JobSummary:
    """What a job did.

    Attributes:
        frames: The processed frames of videos and animations, and the pages of multi-page images.
        dropped_frames: The frames of live sources that were skipped because a newer one had arrived.
        failed: The error message of each input that could not be processed.
        unsupported: Those of `failed` whose format cannot be decoded.
        without_faces: The inputs in which no face was found and no box was covered.
        lost: For each property that a copy could not hold, the inputs that had it.
        archive_directory: Where conflicting earlier results have been moved, if there were any.
        is_interrupted: SIGINT or SIGTERM ended a stream. The outputs up to that frame are complete.
    """

    images: int = 0
    frames: int = 0
    dropped_frames: int = 0
    faces: int = 0
    failed: dict[str, str] = field(default_factory=dict)
    unsupported: list[str] = field(default_factory=list)
    without_faces: list[str] = field(default_factory=list)
    lost: dict[str, list[str]] = field(default_factory=dict)
    archive_directory: Path | None = None
    is_interrupted: bool = False
    _last_position: tuple[str, int] = field(default=("", -1), repr=False)

    def count_record(self, record: Record) -> None:
        path, (last_path, last_index) = record["path"], self._last_position
        if "error" in record:
            self.failed[path] = record["error"]
            self.unsupported += [path] if record.get("unsupported") else []
        else:
            frame_index = record.get("frame", 0)
            if path != last_path or frame_index <= last_index:  # an input's first record
                self.without_faces.append(path)
                last_index = -1
            self.dropped_frames += frame_index - last_index - 1
            self.frames += "frame" in record
            self.images += "frame" not in record
            self.faces += len(record["faces"])
            self._last_position = path, frame_index
        if self.without_faces[-1:] == [path] and ("error" in record or record["faces"] or record.get("blurred")):
            self.without_faces.pop()
        for loss in record.get("lost", ()):
            self.lost.setdefault(loss, []).append(path)
