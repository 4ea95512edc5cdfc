"""The source of the proposals of `fast_rcnn` and `sppnet`."""

import inspect
from dataclasses import dataclass

from facetrain.configuration.compose import Config
from facetrain.loading.artifacts import find_artifact
from facetrain.models.checkpoints import rebuild_network
from facetrain.models.detectors.dense import DenseDetector
from facetrain.models.detectors.external_proposals import BackendProposer, ExternalProposalDetector
from facetrain.models.detectors.two_stage import TwoStageDetector

DENSE_PARAMETERS = inspect.signature(DenseDetector).parameters


@dataclass(frozen=True)
class ProposerFile:
    """`weights` is as for `facetrain.load`."""

    weights: str

    def load_proposer(self) -> tuple[DenseDetector | BackendProposer, Config]:
        """Return the proposer, and a config that rebuilds it without `weights`.

        Of a facetrain checkpoint with a dense first stage, it is that stage. Any other detector runs whole.
        """
        artifact = find_artifact(self.weights, prefer_checkpoint=True)
        loaded = artifact.load_network() if artifact.is_checkpoint else None
        if loaded and loaded.config and _has_dense_first_stage(loaded.network):
            config = {key: node for key, node in loaded.config.items() if key in DENSE_PARAMETERS}
            config |= {"_target_": "facetrain.models.DenseDetector", "class_count": 1}
            network = rebuild_network(config)
            network.load_state_dict(loaded.network.state_dict(), strict=False)
            return network, config
        files = find_artifact(self.weights, "auto", "cpu").read_model_files()
        return BackendProposer(files), {"_target_": "facetrain.models.BackendProposer", "files": files}


def _has_dense_first_stage(network: DenseDetector) -> bool:
    is_two_stage = isinstance(network, TwoStageDetector) and not isinstance(network, ExternalProposalDetector)
    return is_two_stage or type(network) is DenseDetector
