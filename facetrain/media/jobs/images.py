"""Processing one image file, with all of its pages or frames."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from facetrain.core.detections import Detections
from facetrain.core.image_formats import read_color_tags
from facetrain.core.image_reader import ImageFrame, open_image
from facetrain.core.image_writer import ImageWriter
from facetrain.media.blur import cover_regions, expand_boxes, select_region_shapes
from facetrain.media.draw import draw
from facetrain.media.jobs.job import Job
from facetrain.media.jobs.labels import Labels
from facetrain.media.jobs.options import BLURRED, DRAWN, JobOptions
from facetrain.media.jobs.records import Record, serialize_covered_boxes


def process_image(job: Job, path: Path, output_name: str) -> list[Record]:
    """Return a record for each frame. The first lists under `lost` what the copies cannot hold."""
    records = []
    with open_image(path) as reader:
        paths = {name: job.output_directory / name / output_name for name in job.options.copy_directory_names}
        color_tags = read_color_tags(reader.header, reader.file) if paths else {}
        indices, has_embedded_images = reader.find_frame_indices()
        writers = {name: ImageWriter(copy_path, len(indices), color_tags) for name, copy_path in paths.items()}
        for frame_index, frame in enumerate(map(reader.read_frame, indices)):
            record: Record = {"path": str(path)} | ({"frame": frame_index} if len(indices) > 1 else {})
            all_faces, boxes = _find_faces(job, frame.rgb, path, record.get("frame"))
            faces = all_faces[: job.options.max_faces]
            record |= job.create_record(frame, faces, f"{output_name}_{frame_index:06}" if indices[1:] else output_name)
            if DRAWN in writers:
                writers[DRAWN].add_frame(_replace_pixels(frame, draw(frame.rgb, faces, job.class_names)))
            if BLURRED in writers:
                writers[BLURRED].add_frame(_blur_frame(frame, boxes, all_faces, job.options))
                record["blurred"] = serialize_covered_boxes(boxes, record["width"], record["height"])
            if job.contact_sheet:
                job.contact_sheet.add_boxes(str(path), record.get("frame"), frame.flatten(), boxes)
            records.append(record)
    for writer in writers.values():
        writer.save()
        if losses := writer.losses | ({"embedded previews, gain maps or layers"} if has_embedded_images else set()):
            records[0]["lost"] = sorted(losses)
    return records


def _find_faces(job: Job, image: np.ndarray, path: Path, frame_index: int | None) -> tuple[Detections, np.ndarray]:
    """The faces to report, and the boxes `[N, 4]` to cover, without their margin."""
    if isinstance(job.face_source, Labels):
        return job.face_source.get_faces(path, frame_index, (image.shape[1], image.shape[0]))
    if job.blur_search is None:
        return job.face_source.detect(image), Detections.empty().boxes
    detections, boxes = job.blur_search.search(image, thorough=True)
    return detections[detections.scores >= job.face_source.threshold], boxes


def _replace_pixels(frame: ImageFrame, rgb: np.ndarray) -> ImageFrame:
    """The pixels that change become opaque."""
    alpha = None if frame.alpha is None else np.where((rgb != frame.rgb).any(axis=2), 255, frame.alpha)
    return replace(frame, rgb=rgb, alpha=alpha)


def _blur_frame(frame: ImageFrame, boxes: np.ndarray, faces: Detections, options: JobOptions) -> ImageFrame:
    """Partial transparency can show a face too, so alpha is also covered. Fully transparent pixels stay so."""
    rgb, alpha, regions = frame.rgb.copy(), None, expand_boxes(boxes)
    shapes = select_region_shapes(boxes, options.blur_shape, faces)
    cover_regions(rgb, regions, options.blur_style, shapes)
    if frame.alpha is not None:
        is_transparent = frame.alpha == 0
        alpha = np.where(is_transparent, 255, frame.alpha)
        cover_regions(alpha, regions, options.blur_style, shapes, fill=255)
        alpha[is_transparent] = rgb[is_transparent] = 0
    return replace(frame, rgb=rgb, alpha=alpha)
