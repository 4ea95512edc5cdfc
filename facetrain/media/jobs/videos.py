"""Processing one video as a pipeline: decoding, detection, rendering and encoding overlap."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from facetrain.core.boxes import compute_iou
from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.core.image_reader import ImageFrame
from facetrain.core.parallel import thread_map
from facetrain.media.blur import cover_regions, expand_boxes, select_region_shapes
from facetrain.media.blur_search import BlurSearch
from facetrain.media.draw import draw
from facetrain.media.frame import Frame
from facetrain.media.jobs.job import Job, open_output
from facetrain.media.jobs.labels import Labels
from facetrain.media.jobs.options import BLURRED, DRAWN
from facetrain.media.jobs.records import Record, serialize_covered_boxes, serialize_faces
from facetrain.media.jobs.track_crops import TrackCrops
from facetrain.media.keyframes import SearchedFrame, mark_keyframes, propagate_keyframe_boxes
from facetrain.media.live import LiveReceiver
from facetrain.media.sources import Stream
from facetrain.media.video_reader import VideoReader
from facetrain.media.video_search import detect_frames, select_faces
from facetrain.media.video_writer import VideoWriter
from facetrain.tracking.gap_filling import fill_detection_gaps
from facetrain.tracking.tracker import Tracker

KEYFRAME_SECONDS = 0.5  # between the thorough searches of blurring
GAP_SECONDS = 0.2  # for which a box is covered before and after its detection
MAX_BUFFERED_FRAMES = 30  # for each of those two
NEW_BOX_MAX_IOU = 0.1  # with the boxes of the previous frame, for a box to enter the contact sheet
PLANE_SCALES = (1, 0.5, 0.5)
NO_BOXES = Detections.empty().boxes


class FrameResult(NamedTuple):
    frame: Frame
    faces: Detections
    covered_boxes: np.ndarray = NO_BOXES


class VideoPipeline:
    """Iterating yields a record for each frame, and writes the copies.

    A file's copies get their names only once they are complete. A stream cannot be read again, so its copies are
    written in place and are finalized however it ends.
    """

    def __init__(self, job: Job, source: Path | Stream, output_name: str) -> None:
        self.job, self.options, self.source, self.output_name = job, job.options, source, output_name
        self.writers: dict[str, VideoWriter] = {}
        self.stream_error: FacetrainError | None = None
        has_track_crops = job.options.track and job.options.crop_directory_names
        self.track_crops = TrackCrops(job, output_name) if has_track_crops else None

    def __iter__(self) -> Generator[Record, None, None]:
        with ExitStack() as stack:
            reader = stack.enter_context(closing(VideoReader(self.source, self.options.live, self.options.mute)))
            for name in self.options.copy_directory_names:
                path = self.job.output_directory / name / self.output_name
                file = stack.enter_context(open_output(path, in_place=isinstance(self.source, Stream)))
                self.writers[name] = stack.enter_context(VideoWriter(file, path.suffix, reader))
            frames = stack.enter_context(closing(self._read_frames(reader)))
            results = stack.enter_context(closing(self._find_faces(frames, reader)))
            workers = self.job.workers if self.options.directory_names and not reader.is_live else 1
            rendered = thread_map(self._render_frame, self._add_to_contact_sheet(results), workers)
            for record_index, (record, copies) in enumerate(stack.enter_context(closing(rendered))):
                for name, writer in self.writers.items():
                    writer.write(copies[name])
                    if not record_index and writer.losses:
                        record["lost"] = sorted(writer.losses)
                yield record
        if self.stream_error:
            raise self.stream_error

    def _read_frames(self, reader: VideoReader) -> Generator[Frame, None, None]:
        """Audio goes directly to the writers. A stream's error is deferred until the pipeline has drained."""
        try:
            if reader.is_live:
                yield from LiveReceiver(reader, self.options.reconnect_timeout).iterate_frames(self.job.stop)
                return
            for item in reader:
                if self.job.stop.is_set():
                    return
                if isinstance(item, Frame):
                    yield item
                else:
                    for writer in self.writers.values():
                        writer.write(item)
        except FacetrainError as error:
            if isinstance(self.source, Path):
                raise
            self.stream_error = error

    def _find_faces(self, frames: Iterable[Frame], reader: VideoReader) -> Generator[FrameResult, None, None]:
        if isinstance(self.job.face_source, Labels):
            assert isinstance(self.source, Path)
            for frame in frames:
                faces, boxes = self.job.face_source.get_faces(self.source, frame.index, frame.size)
                yield FrameResult(frame, faces[: self.options.max_faces], boxes)
            return
        detector = self.job.face_source
        tracker = Tracker(detector.threshold) if self.options.track else None
        if self.job.blur_search:
            results = _search_for_blurring(self.job.blur_search, frames, reader, detector.workers)
        else:
            pairs = detect_frames(detector, frames, reader, tracker, self.options.search_interval)
            results = (FrameResult(*pair) for pair in pairs)
        for frame, detections, boxes in results:
            faces = select_faces(frame, detections, tracker, detector.threshold)[: self.options.max_faces]
            if self.track_crops and tracker:
                self.track_crops.add_faces(frame, faces)
                self.track_crops.write_ended_tracks(tracker.active_ids)
            yield FrameResult(frame, faces, boxes)
        if self.track_crops:
            self.track_crops.write_ended_tracks()

    def _add_to_contact_sheet(self, results: Iterable[FrameResult]) -> Iterator[FrameResult]:
        previous_boxes = NO_BOXES
        for result in results:
            frame, _, boxes = result
            if sheet := self.job.contact_sheet:
                is_new = compute_iou(boxes, previous_boxes).max(axis=1, initial=0) <= NEW_BOX_MAX_IOU
                if is_new.any():
                    sheet.add_boxes(str(self.source), frame.index, frame.to_rgb(), boxes[is_new])
            previous_boxes = boxes
            yield result

    def _render_frame(self, result: FrameResult) -> tuple[Record, dict[str, Frame]]:
        """The frame's record, and its copies by directory name. Blurring modifies the frame in place."""
        (frame, faces, boxes), options, copies = result, self.options, {}
        record = {"path": str(self.source), "frame": frame.index, "time": round(frame.time, 4)}
        if options.crop_directory_names and not self.track_crops:
            record |= self.job.create_record(ImageFrame(frame.to_rgb()), faces, f"{self.output_name}_{frame.index:06}")
        else:
            rows = serialize_faces(faces, self.job.class_names)
            if self.track_crops:
                rows = [row | self.track_crops.get_names(row["track_id"]) for row in rows]
            record |= {"width": frame.size[0], "height": frame.size[1], "faces": rows}
        if options.draw:
            copies[DRAWN] = frame.replace_pixels(draw(frame.to_rgb(), faces, self.job.class_names))
        if options.blur:
            shapes = select_region_shapes(boxes, options.blur_shape, faces)
            for plane, scale, fill in zip(frame.get_planes(), PLANE_SCALES, frame.black, strict=True):
                cover_regions(plane, expand_boxes(boxes) * scale, options.blur_style, shapes, fill)
            copies[BLURRED], record["blurred"] = frame, serialize_covered_boxes(boxes, *frame.size)
        return record, copies


def _search_for_blurring(
    search: BlurSearch, frames: Iterable[Frame], reader: VideoReader, workers: int
) -> Iterator[FrameResult]:
    """Only keyframes get the thorough search. Their boxes are propagated, and then the gaps are filled."""

    def search_frame(marked_frame: tuple[Frame, bool]) -> SearchedFrame[tuple[Frame, Detections]]:
        frame, is_keyframe = marked_frame
        detections, boxes = search.search(frame.to_rgb(), thorough=is_keyframe)
        return SearchedFrame((frame, detections), np.ascontiguousarray(frame.get_planes()[0]), boxes, is_keyframe)

    interval, radius = (
        min(MAX_BUFFERED_FRAMES, max(2, round(seconds * reader.frame_rate)))
        for seconds in (KEYFRAME_SECONDS, GAP_SECONDS)
    )
    marked_frames = mark_keyframes(frames, lambda frame: frame.get_planes()[0], interval)
    propagated = propagate_keyframe_boxes(thread_map(search_frame, marked_frames, 1 if reader.is_live else workers))
    for payload, boxes in fill_detection_gaps(
        ((payload, payload[0].time, boxes) for payload, boxes in propagated), radius
    ):
        yield FrameResult(*payload, boxes)
