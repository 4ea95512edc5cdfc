"""Two-stage detectors: kestrel and the R-CNN family."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from facetrain.models.detectors.dense import DenseDetector, DenseOutput, build_neck
from facetrain.models.detectors.downscaled_pass import CandidateTensors
from facetrain.models.roi.base import RoIOutput
from facetrain.models.roi.proposals import LabeledBoxes, Proposals, ProposalSelector


class TwoStageDetector(DenseDetector):
    """A proposal network, a proposal selector, an RoI extractor and an RoI head.

    The proposal network is the inherited dense detector, so its config keys and weights are those of a one-stage
    model. The second stage replaces the predictions of the selected priors; all other priors score 0.

    Args:
        roi_extractor: Called with the channels and strides of the levels. The module maps images, levels and
            `Proposals` to `RoIFeatures`, and has `channels` and `size`.
        roi_head: Called with those two and `class_count`. The module maps `RoIFeatures` to an `RoIOutput`.
            If it has no `class_id_logits` layer, the first stage predicts the classes.
        average_logits: Score with the mean log-odds of both stages, in place of the second stage's.
        proposal_network: The arguments of `DenseDetector`.
    """

    def __init__(
        self,
        proposal_selector: ProposalSelector,
        roi_extractor: Callable[[Sequence[int], Sequence[int]], nn.Module],
        roi_head: Callable[[Any, Any, int], nn.Module],
        average_logits: bool = False,
        class_count: int = 1,
        **proposal_network: Any,
    ) -> None:
        # The second stage is initialized before the neck and head: the weights for a seed depend on this order.
        with torch.random.fork_rng(devices=[]):
            _, channels = build_neck(proposal_network["backbone"], proposal_network["neck"])
        extractor = roi_extractor(channels, proposal_network["priors"].strides)
        head = roi_head(extractor.channels, extractor.size, class_count)
        has_class_predictor = any("class_id_logits" in name for name, _ in head.named_parameters())
        super().__init__(**proposal_network, class_count=1 if has_class_predictor else class_count)
        self.proposal_selector, self.roi_extractor, self.roi_head = proposal_selector, extractor, head
        self.average_logits, self.class_count = average_logits, class_count

    def forward(self, images: Tensor, targets: LabeledBoxes | None = None) -> DenseOutput:
        output = self.predict_dense(images)
        if not self.training:
            return output
        with torch.no_grad():
            dense = output.decode_candidates()
            proposals = self.proposal_selector.sample_training_proposals(
                images, dense["boxes"], dense["scores"], targets
            )
        return replace(output, rois=self.predict_rois(images, output.levels, proposals))

    def predict_rois(self, images: Tensor, levels: Sequence[Tensor], proposals: Proposals) -> RoIOutput:
        return self.roi_head(self.roi_extractor(images, levels, proposals))

    def refine_candidates(self, images: Tensor, levels: Sequence[Tensor], dense: CandidateTensors) -> CandidateTensors:
        proposals, indices, is_valid = self.proposal_selector.select_proposals(dense["boxes"], dense["scores"])
        rois = self.predict_rois(images, levels, proposals)
        flat = {name: values.flatten(0, 1) for name, values in dense.items()}
        logits = rois.logits
        if self.average_logits:
            logits = (flat["scores"][indices].clamp(1e-6, 1 - 1e-6).logit() + logits) / 2
        # Padding must have no effect, as runtimes break the ties between its scores differently.
        boxes = torch.where(is_valid[:, None], rois.boxes, proposals.boxes)
        flat["boxes"] = flat["boxes"].index_put((indices,), boxes)
        refined = {"scores": logits.sigmoid()} | {
            name: rois.extras[name] for name in self.output_names if name in rois.extras
        }
        if rois.landmarks is not None:
            refined["landmarks"] = rois.landmarks
        if rois.class_id_logits is not None:
            refined["class_ids"] = rois.class_id_logits.argmax(dim=1)
        for name, values in refined.items():
            masked = values * is_valid.view(-1, *[1] * (values.ndim - 1))
            flat[name] = values.new_zeros(flat["boxes"].shape[0], *values.shape[1:]).index_put((indices,), masked)
        return {name: values.unflatten(0, dense["scores"].shape) for name, values in flat.items()}
