"""Training MTCNN's networks in sequence, each on the windows that the earlier ones accept."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from facetrain.core.allocator import keep_freed_memory
from facetrain.core.errors import FacetrainError
from facetrain.export.formats.mtcnn import export_mtcnn
from facetrain.inference.cascades.base import PyramidScales
from facetrain.inference.cascades.mtcnn import STAGE_INPUT_SIZES, STAGE_NAMES, Mtcnn
from facetrain.models.detectors.mtcnn import StageNet, build_torch_cascade
from facetrain.storage.model_spec import ModelSpec
from facetrain.training.cascades.base import StageContext, StagewiseProcedure, State, check_range
from facetrain.training.cascades.mtcnn_examples import (
    MIN_FACE_SIZE,
    NEGATIVE,
    PART,
    POSITIVE,
    Examples,
    generate_examples,
    generate_window_scores,
)
from facetrain.training.network.hardware import select_device
from facetrain.training.optim.schedules import LinearDecay

log = logging.getLogger(__name__)

# Each stage's network index, and its start and end as fractions of the budget. The first network has two stages:
# one on random windows, and one on its own false positives.
STAGES = ((0, 0.0, 0.08), (0, 0.08, 0.25), (1, 0.25, 0.55), (2, 0.55, 1.0))
MINING_FRACTION = 0.35  # of a stage's time
STEPS_PER_IMAGE = 2  # with `steps`, this limits the mining instead
MAX_PATCH_BYTES = 2 << 30
MAX_ACCEPTED_FRACTION = 0.01  # of all windows, by the first network; the released one accepts 0.006
CALIBRATION_IMAGE_COUNT = 48
BATCH_LABELS = (NEGATIVE, NEGATIVE, NEGATIVE, PART, POSITIVE, POSITIVE)
SCHEDULE = LinearDecay(warmup_steps=20, constant_fraction=0.3)


@dataclass(frozen=True)
class MtcnnStages(StagewiseProcedure):
    """`steps` is the total of all three networks.

    Attributes:
        scales: The first network's pyramid.
        stage_thresholds: The minimum scores of a window in the first and the second network.
        batches: For each network, its batch size divided by `len(BATCH_LABELS)`.
        hard_example_fraction: The fraction of a batch's class losses that is kept.
        box_weight: The weight of the box loss; that of the class loss is 1.
        landmark_weights: For each network. Only the last one is exported with its landmark layer.
        lr: AdamW's learning rate.
    """

    scales: PyramidScales
    stage_thresholds: Sequence[float]
    batches: Sequence[int]
    hard_example_fraction: float
    box_weight: float
    landmark_weights: Sequence[float]
    lr: float

    def __post_init__(self) -> None:
        self._build_settings(ModelSpec(1))
        for name, values in (("batches", self.batches), ("landmark_weights", self.landmark_weights)):
            if len(values) != len(STAGE_NAMES):
                raise FacetrainError(f"procedure.{name} must have {len(STAGE_NAMES)} values, got {values}")
        check_range("batches", min(self.batches), 1)
        check_range("hard_example_fraction", self.hard_example_fraction, 1e-9, 1)
        check_range("lr", self.lr, 1e-9)

    def build_cascade(self, state: State, spec: ModelSpec) -> Mtcnn:
        networks = [_build_network(network_index, state) for network_index in range(len(STAGE_NAMES))]
        for network in networks[:-1] if state["landmarks"] else networks:
            del network.head[2]
        return export_mtcnn(networks, self._build_settings(spec), threads=1)

    def train_stage(self, stage: StageContext, state: State) -> bool:
        keep_freed_memory()
        torch.manual_seed(int(stage.rng.integers(2**63)))
        (network_index, start, end), total_steps = STAGES[stage.index], stage.budget.steps
        name, device = STAGE_NAMES[network_index], select_device(stage.config.trainer.accelerator)
        step_count = total_steps and max(1, round(total_steps * end) - round(total_steps * start))
        trained = [_build_network(index, state) for index in range(max(network_index, stage.index > 0))]
        proposer = build_torch_cascade(trained, self._build_settings(stage.spec), device) if trained else None
        stream = generate_examples(stage.data.train, STAGE_INPUT_SIZES[network_index], proposer, stage.rng)
        max_image_count = step_count and step_count // STEPS_PER_IMAGE + 8
        examples = _collect_examples(islice(stream, max_image_count), stage, start + MINING_FRACTION * (end - start))

        network = _build_network(network_index, state)
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimizer = torch.optim.AdamW(network.parameters(), self.lr, fused=True)
        index_groups = [np.flatnonzero(examples.labels == label) for label in BATCH_LABELS]
        start_time, step, progress, mean_loss = stage.budget.get_elapsed_seconds(), 0, 0.0, 0.0
        duration = max(1e-3, end * stage.budget.seconds - start_time)
        while progress < 1:
            indices = np.concatenate([stage.rng.choice(group, self.batches[network_index]) for group in index_groups])
            patches, *targets = [torch.from_numpy(column[indices]).to(device) for column in examples]
            if not (loss := self._compute_loss(network_index, network(patches), *targets)).isfinite():
                raise FacetrainError(f"the loss of {name} is not finite; start a new run with a lower procedure.lr")
            optimizer.param_groups[0]["lr"] = self.lr * SCHEDULE(step, progress)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            mean_loss += (loss.item() - mean_loss) / min(step, 50)
            progress = step / step_count if step_count else (stage.budget.get_elapsed_seconds() - start_time) / duration

        log.info(f"{name}: {step} steps on {len(examples.labels)} patches, to a loss of {mean_loss:.3f}")
        if network_index == 0:
            self._calibrate_bias(network, stage, device)
        state |= {f"{name}.{key}": value.cpu().numpy() for key, value in network.state_dict().items()}
        state |= {"steps": np.array(state.get("steps", 0) + step), "landmarks": np.array(stage.config.landmarks)}
        return stage.index + 1 < len(STAGES)

    def _compute_loss(
        self, network_index: int, outputs: Sequence[Tensor], labels: Tensor, box_targets: Tensor, point_targets: Tensor
    ) -> Tensor:
        """Classify the hardest positives and negatives; regress boxes of positives and parts, points of positives."""
        logits, boxes, points = (output[:, 0, 0] for output in outputs)
        is_classified, is_positive = labels != PART, labels == POSITIVE
        class_losses = F.binary_cross_entropy_with_logits(
            logits[is_classified], is_positive[is_classified].float(), reduction="none"
        )
        class_loss = class_losses.topk(max(1, round(self.hard_example_fraction * len(class_losses)))).values.mean()
        box_loss = (boxes - box_targets)[labels != NEGATIVE].square().sum(dim=1).mean()
        mask = is_positive[:, None] & point_targets.isfinite()
        landmark_loss = (points - point_targets.nan_to_num())[mask].square().sum() / (mask.sum() / 10).clamp(min=1)
        return class_loss + self.box_weight * box_loss + self.landmark_weights[network_index] * landmark_loss

    def _calibrate_bias(self, network: StageNet, stage: StageContext, device: str) -> None:
        """Limit the first network to `MAX_ACCEPTED_FRACTION`; the cascade's latency grows with the accepted windows."""
        cascade = build_torch_cascade([network], self._build_settings(stage.spec), device)
        stream = generate_window_scores(stage.data.train, cascade, stage.rng)
        scores, threshold = np.concatenate(list(islice(stream, CALIBRATION_IMAGE_COUNT))), self.stage_thresholds[0]
        quantile = np.quantile(scores, 1 - MAX_ACCEPTED_FRACTION)
        quantile_logit, threshold_logit = torch.tensor([quantile, threshold]).logit(1e-7).tolist()
        log.info(
            f"It accepts {np.mean(scores >= threshold):.1%} of all windows; the limit is {MAX_ACCEPTED_FRACTION:.0%}"
        )
        with torch.no_grad():
            network.get_parameter("head.0.bias")[1] -= max(0, quantile_logit - threshold_logit)

    def _build_settings(self, spec: ModelSpec) -> Mtcnn:
        """Return a cascade without networks, which validates and carries the inference settings."""
        return Mtcnn([], self.scales, self.stage_thresholds, spec, "torch", 1)


def _build_network(network_index: int, state: State) -> StageNet:
    network, prefix = StageNet(network_index, landmarks=True), f"{STAGE_NAMES[network_index]}."
    if weights := {key.removeprefix(prefix): torch.tensor(state[key]) for key in state if key.startswith(prefix)}:
        network.load_state_dict(weights)
    return network


def _collect_examples(stream: Iterator[Examples], stage: StageContext, end_fraction: float) -> Examples:
    """Concatenate `stream` up to `MAX_PATCH_BYTES` or `end_fraction` of the budget, once every label is present."""
    chunks, byte_count, missing_labels = [], 0, set(BATCH_LABELS)
    for chunk in stream:
        chunks.append(chunk)
        byte_count += chunk.patches.nbytes
        missing_labels -= set(chunk.labels.tolist())
        if not missing_labels and (byte_count > MAX_PATCH_BYTES or stage.has_elapsed(end_fraction)):
            break
    if missing_labels:
        raise FacetrainError(
            f"the images have too few faces of {MIN_FACE_SIZE} pixels or more, or no background; add images or steps"
        )
    return Examples(*map(np.concatenate, zip(*chunks, strict=True)))
