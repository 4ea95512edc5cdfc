"""The state that the inputs of one job share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import BinaryIO

import numpy as np

from facetrain.core.detections import Detections
from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import name_write_errors, open_atomic
from facetrain.core.image_reader import ImageFrame
from facetrain.core.image_writer import ImageWriter
from facetrain.core.parallel import get_cpu_count
from facetrain.inference.backend_detector import BackendDetector
from facetrain.media.blur import require_masks
from facetrain.media.blur_search import BlurSearch
from facetrain.media.crop import align, crop
from facetrain.media.jobs.contact_sheet import ContactSheet
from facetrain.media.jobs.labels import Labels
from facetrain.media.jobs.options import ALIGNED, CROPS, JobOptions
from facetrain.media.jobs.records import Record, serialize_faces

BLANK_IMAGE = np.zeros((1, 1, 3), np.uint8)
CROP_KEYS = {CROPS: "crop", ALIGNED: "aligned"}  # the key of a face's record, by directory


class Job:
    """Where the faces come from, the options and the output directory. Threads may share it.

    Attributes:
        stop: Once it is set, the current stream ends as if its source had, and no further input is started.
    """

    def __init__(self, face_source: BackendDetector | Labels, output_directory: Path, options: JobOptions) -> None:
        self.face_source, self.output_directory, self.options = face_source, output_directory, options
        self.class_names = face_source.class_names
        self.contact_sheet, self.stop = ContactSheet() if options.contact_sheet else None, Event()
        self.workers, self.blur_search = get_cpu_count(), None
        if not isinstance(face_source, Labels):
            self.workers, self.blur_search = face_source.workers, BlurSearch(face_source) if options.blur else None
            # Refuse a model without the required outputs before anything is written.
            if options.align:
                align(BLANK_IMAGE, face_source.detect(BLANK_IMAGE)[:0])
            if options.blur_shape == "mask":
                require_masks(face_source.detect(BLANK_IMAGE))

    def create_record(self, frame: ImageFrame, faces: Detections, stem: str) -> Record:
        """Write the crops of `faces` as `STEM_INDEX.jpg`, and return the record of an image or frame."""
        rows = serialize_faces(faces, self.class_names)
        image = frame.flatten() if self.options.crop_directory_names else frame.rgb
        for directory_name in self.options.crop_directory_names:
            for index, row in enumerate(rows):
                row[CROP_KEYS[directory_name]] = name = f"{directory_name}/{stem}_{index}.jpg"
                self.write_crop(name, replace(frame, rgb=self.crop_face(directory_name, image, faces[index], stem)))
        return {"width": image.shape[1], "height": image.shape[0], "faces": rows}

    def crop_face(self, directory_name: str, image: np.ndarray, face: Detections, stem: str) -> np.ndarray:
        if directory_name == CROPS:
            return crop(image, face, self.options.crop_size, self.options.margin)[0]
        if face.landmarks is None or np.isnan(face.landmarks).any():
            raise FacetrainError(f"a face in {stem} has no landmarks in the labels; use --crop in place of --align")
        return align(image, face, self.options.align_size)[0]

    def write_crop(self, name: str, frame: ImageFrame) -> None:
        writer = ImageWriter(self.output_directory / name)
        writer.add_frame(replace(frame, alpha=None))
        writer.save()


@contextmanager
def open_output(path: Path, in_place: bool) -> Iterator[BinaryIO]:
    """Open an output file: atomically, or `in_place` so that what was written survives a failure."""
    if not in_place:
        with open_atomic(path) as file:
            yield file
        return
    with name_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            yield file
