"""Running a network in torch."""

import copy

import numpy as np
import torch
from torch import nn

from facetrain.core.errors import FacetrainError
from facetrain.inference.backends.base import Candidates
from facetrain.models.detectors.dense import DenseDetector
from facetrain.models.layers import BatchNorm
from facetrain.models.roi.heads import MLPHead
from facetrain.storage.model_spec import ModelSpec

FUSABLE_NORMS = (nn.BatchNorm2d, BatchNorm)  # other subclasses, such as timm's, hold an activation too


class TorchBackend:
    """A frozen float32 copy of a network, taken when the backend is constructed.

    Args:
        device: "cpu", "cuda", or "auto" for CUDA where there is one.
        threads: Torch has one such setting for the whole process; None leaves it.
    """

    runtime = "torch"

    def __init__(
        self, network: DenseDetector, spec: ModelSpec, device: str = "auto", threads: int | None = None
    ) -> None:
        self.spec, (self.device, self.threads) = spec, select_torch_device(device, threads)
        self.network = convert_to_channels_last(fuse_batch_norm(network).to(self.device))

    def __call__(self, images: np.ndarray) -> Candidates:
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
            outputs = self.network.predict_candidates(torch.tensor(images, device=self.device))
        return Candidates(
            **{name: output.cpu().numpy() for name, output in zip(self.network.output_names, outputs, strict=True)}
        )


def select_torch_device(device: str, threads: int | None) -> tuple[torch.device, int]:
    """Return the device, and the number of cores that one call uses."""
    if device == "cuda" and not torch.cuda.is_available():
        raise FacetrainError("torch finds no CUDA device; use device cpu")
    if threads:
        torch.set_num_threads(threads)
    selected_device = torch.device(device if device != "auto" else "cuda" if torch.cuda.is_available() else "cpu")
    return selected_device, torch.get_num_threads() if selected_device.type == "cpu" else 2


def convert_to_channels_last(network: DenseDetector) -> DenseDetector:
    return network.to(memory_format=torch.channels_last)


def calibrate_batch_norm(network: DenseDetector) -> DenseDetector:
    """Estimate the running statistics of an untrained network, whose outputs are otherwise very large."""
    with torch.no_grad():
        for _ in range(40):
            network(torch.randint(256, (2, 256, 256, 3), dtype=torch.uint8))
    return network.eval()


def fuse_batch_norm(network: DenseDetector) -> DenseDetector:
    """Return a copy for inference, with each batch normalization fused into the convolution before it.

    An `MLPHead` with `svd_rank` is factorized too.
    """
    network = copy.deepcopy(network).eval().requires_grad_(False)
    for head in [module for module in network.modules() if isinstance(module, MLPHead)]:
        head.compress_for_inference()
    for sequence in [module for module in network.modules() if isinstance(module, nn.Sequential)]:
        for index in range(1, len(sequence)):
            conv, norm = sequence[index - 1], sequence[index]
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d) and type(norm) in FUSABLE_NORMS:
                sequence[index - 1], sequence[index] = nn.utils.fuse_conv_bn_eval(conv, norm), nn.Identity()
    return network


def fuse_input_normalization(network: DenseDetector) -> DenseDetector:
    """As `fuse_batch_norm`, and also fuse the input normalization if the first convolution is unpadded."""
    network = fuse_batch_norm(network)
    if (stem := getattr(network.backbone, "unpadded_stem", None)) is not None:
        stem.weight.mul_(network.inverse_std)
        stem.bias.sub_((stem.weight * network.mean).sum(dim=(1, 2, 3)))
        network.normalizes_input = False
    return network
