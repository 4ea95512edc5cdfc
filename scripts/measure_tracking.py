"""Count identity switches on real faces that move along known paths, against ByteTrack on the same detections.

    PYTHONPATH=DIRECTORY_WITH_TRACKERS python scripts/measure_tracking.py WIDER_DIR [--first_seed 0] [--scenes 8]

The reference is `ByteTrackTracker` of Roboflow's `trackers` package: with its defaults, and with the score thresholds
of the model. A scene has six faces for ten seconds at 640 x 360, and each face is removed for five frames every two
seconds. As in CLEAR MOT, a face keeps its match while the IoU is at least 0.3, the others are matched by the Hungarian
method, and a switch is a match whose id differs from that of the face's previous match.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import supervision
from scipy.optimize import linear_sum_assignment
from synthetic_video import FRAME_RATE, Scene, read_face_sprites
from trackers import ByteTrackTracker

import facetrain
from facetrain import Detections
from facetrain.core.boxes import compute_iou
from facetrain.evaluation.reporting.tables import format_markdown_table
from facetrain.tracking.tracker import Tracker

FACE_COUNT, FRAME_COUNT, GAP_FRAMES, GAP_PERIOD = 6, 300, 5, 60
MATCH_IOU_THRESHOLD, MIN_SCORE = 0.3, 0.1

Update = Callable[[Detections, float], Detections]


def create_reference(**settings: float) -> Update:
    tracker = ByteTrackTracker(frame_rate=FRAME_RATE, **settings)

    def update(detections: Detections, _timestamp: float) -> Detections:
        result = tracker.update(supervision.Detections(detections.boxes, confidence=detections.scores))
        return Detections(result.xyxy, np.ones(len(result)), track_ids=result.tracker_id)[result.tracker_id >= 0]

    return update


def count_switches(update: Update, frames: Sequence[tuple[dict[int, np.ndarray], Detections]]) -> tuple[int, int]:
    """The counts of switches and of matches. A frame is the true box of each visible face, and the detections."""
    last_ids, switch_count, match_count = dict[int, int](), 0, 0
    for index, (true_boxes, detections) in enumerate(frames):
        tracked, face_indices = update(detections, index / FRAME_RATE), list(true_boxes)
        assert tracked.track_ids is not None
        ious = compute_iou(np.array(list(true_boxes.values())).reshape(-1, 4), tracked.boxes)
        is_continued = (
            np.array([last_ids.get(face_index, -1) for face_index in face_indices])[:, None] == tracked.track_ids
        )
        weights = (ious >= MATCH_IOU_THRESHOLD) * (ious + FACE_COUNT * is_continued)
        for row, column in zip(*linear_sum_assignment(weights, maximize=True), strict=True):
            if weights[row, column]:
                track_id = tracked.track_ids[column]
                switch_count += last_ids.get(face_indices[row], track_id) != track_id
                last_ids[face_indices[row]], match_count = track_id, match_count + 1
    return switch_count, match_count


def detect_scene(detector: facetrain.Detector, scene: Scene) -> list[tuple[dict[int, np.ndarray], Detections]]:
    frames, half_sizes = [], scene.sizes[:, None] * (0.4, 0.5)
    for index in range(FRAME_COUNT):
        hidden_indices = [i for i in range(FACE_COUNT) if (index + 9 * i + GAP_FRAMES + 5) % GAP_PERIOD < GAP_FRAMES]
        centers = scene.compute_centers(index)
        boxes = enumerate(np.hstack([centers - half_sizes, centers + half_sizes]))
        true_boxes = {face_index: box for face_index, box in boxes if face_index not in hidden_indices}
        frames.append((true_boxes, detector(scene.render_frame(index, hidden_indices))))
    return frames


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wider", type=Path)
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--scenes", type=int, default=8)
    args = parser.parse_args()

    detector, sprites = facetrain.load(threads=1), read_face_sprites(args.wider, 48)
    threshold, scenes = detector.threshold, []
    for seed in range(args.first_seed, args.first_seed + args.scenes):
        indices = np.random.default_rng(seed).choice(len(sprites), FACE_COUNT, replace=False)
        scenes.append(
            detect_scene(detector.at_threshold(MIN_SCORE), Scene([sprites[i] for i in indices], 640, 360, seed))
        )
    factories: dict[str, Callable[[], Update]] = {
        "facetrain": lambda: Tracker(threshold).update,
        "ByteTrack, defaults": create_reference,
        "ByteTrack, the model's threshold": lambda: create_reference(
            track_activation_threshold=threshold, high_conf_det_threshold=threshold
        ),
    }
    face_count, rows = sum(len(true_boxes) for frames in scenes for true_boxes, _ in frames), []
    for name, create_update in factories.items():
        switch_count, match_count = np.sum([count_switches(create_update(), frames) for frames in scenes], axis=0)
        rows.append([name, str(switch_count), f"{match_count / face_count:.1%} of {face_count}"])
    print(format_markdown_table(["Tracker", "Identity switches", "Faces tracked"], rows))


if __name__ == "__main__":
    main()
