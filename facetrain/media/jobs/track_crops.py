"""Keeping the best crop of each track."""

from collections.abc import Container

import numpy as np

from facetrain.core.boxes import compute_box_sizes
from facetrain.core.detections import Detections
from facetrain.core.image_reader import ImageFrame
from facetrain.media.frame import Frame
from facetrain.media.jobs.job import CROP_KEYS, Job


class TrackCrops:
    """Holds each track's best crops, and writes them when the track ends.

    A face's quality is its score times its shorter side, which counts up to the resolution of the crop.
    """

    def __init__(self, job: Job, output_name: str) -> None:
        self.job, self.output_name = job, output_name
        self._best: dict[int, tuple[float, list[np.ndarray]]] = {}

    def get_names(self, track_id: int) -> dict[str, str]:
        """The files of a track, by the key of a face's record."""
        directory_names = self.job.options.crop_directory_names
        return {CROP_KEYS[name]: f"{name}/{self.output_name}_track_{track_id}.jpg" for name in directory_names}

    def add_faces(self, frame: Frame, faces: Detections) -> None:
        assert faces.track_ids is not None
        options, image = self.job.options, None
        max_size = options.crop_size / (1 + 2 * options.margin)
        qualities = faces.scores * np.minimum(compute_box_sizes(faces.boxes).min(axis=1), max_size)
        for index, (track_id, quality) in enumerate(zip(faces.track_ids.tolist(), qualities.tolist(), strict=True)):
            if track_id not in self._best or quality > self._best[track_id][0]:
                image = frame.to_rgb() if image is None else image
                crops = [
                    self.job.crop_face(name, image, faces[index], self.output_name)
                    for name in options.crop_directory_names
                ]
                self._best[track_id] = quality, crops

    def write_ended_tracks(self, active_ids: Container[int] = ()) -> None:
        for track_id in [track_id for track_id in self._best if track_id not in active_ids]:
            for name, pixels in zip(self.get_names(track_id).values(), self._best.pop(track_id)[1], strict=True):
                self.job.write_crop(name, ImageFrame(pixels))
