"""Run by each process of `test_distributed.py`: the gradients of one batch, of which each rank takes half."""

import torch
from torch.nn.parallel import DistributedDataParallel

from facetrain.configuration.compose import compose_config, instantiate_config
from facetrain.objectives.assigners.base import Targets
from facetrain.training.distributed import DistributedContext


class Loss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = compose_config(["model=kestrel_lite", "landmarks=true"])
        torch.manual_seed(0)
        self.network, self.objective = (
            instantiate_config(config["model"]).eval(),
            instantiate_config(config["objective"]),
        )  # no batch statistics

    def forward(self, images, faces):
        return sum(self.objective(self.network(images), faces).values())


def compute_gradients(loss, rank=0, world_size=1):
    """Most faces are in the first half, so that dividing by a rank's own count would change the gradient."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (4, 96, 96, 3), dtype=torch.uint8, generator=generator)
    corners, image_indices = torch.rand(9, 2, generator=generator) * 60, torch.tensor([0, 0, 0, 0, 1, 1, 1, 1, 3])
    points = corners[:, None] + 20 * torch.rand(9, 5, 2, generator=generator)
    points[8] = torch.nan
    shard_size = len(images) // world_size
    faces = Targets(
        torch.cat([corners, corners + 20], 1), points, torch.zeros(9).bool(), image_indices % shard_size, torch.ones(9)
    )
    loss(images[rank * shard_size : (rank + 1) * shard_size], faces[image_indices // shard_size == rank]).backward()
    return [parameter.grad for parameter in loss.parameters()]


if __name__ == "__main__":
    context = DistributedContext.from_environment()
    with context.open_process_group(cuda=False):
        torch.save(
            compute_gradients(DistributedDataParallel(Loss()), context.rank, context.world_size), f"{context.rank}.pt"
        )
