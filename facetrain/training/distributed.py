"""The processes of a data-parallel run. With a single process, no method communicates."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from facetrain.core.errors import FacetrainError
from facetrain.core.parallel import get_cpu_count


@dataclass(frozen=True)
class DistributedContext:
    """Every process must call the collective methods, in the same order."""

    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1  # the processes on this node
    cluster: ClusterEnvironment = field(default_factory=LightningEnvironment)

    @classmethod
    def from_environment(cls) -> "DistributedContext":
        """Return the context that torchrun or SLURM's srun describes, or that of a single process."""
        cluster: ClusterEnvironment
        if TorchElasticEnvironment.detect():
            cluster = TorchElasticEnvironment()
            return cls(cluster.global_rank(), cluster.world_size(), int(os.environ["LOCAL_WORLD_SIZE"]), cluster)
        if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # a batch script has SLURM_NTASKS, but is one process
            if "SLURM_NTASKS_PER_NODE" not in os.environ:
                raise FacetrainError("each node must run the same number of tasks; give SLURM --ntasks-per-node")
            cluster = SLURMEnvironment(auto_requeue=False)
            return cls(cluster.global_rank(), cluster.world_size(), int(os.environ["SLURM_NTASKS_PER_NODE"]), cluster)
        return cls()

    @property
    def is_main_process(self) -> bool:
        """Only the main process writes files and prints."""
        return self.rank == 0

    @property
    def cpu_count(self) -> int:
        """The cores for this process: its affinity mask if the launcher set one, else an equal part of the node's."""
        is_pinned = get_cpu_count() < (os.cpu_count() or 1)
        return get_cpu_count() if is_pinned else max(1, get_cpu_count() // self.local_world_size)

    @contextmanager
    def open_process_group(self, cuda: bool) -> Iterator[None]:
        """Initialize the process group before Lightning would, because the run directory is broadcast first."""
        if self.world_size == 1:
            yield
            return
        os.environ.update(MASTER_ADDR=self.cluster.main_address, MASTER_PORT=str(self.cluster.main_port))
        dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", rank=self.rank, world_size=self.world_size)
        try:
            yield
        finally:
            dist.destroy_process_group()

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return every process's `value`, by rank."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def all_reduce_max(self, values: Sequence[float]) -> list[float]:
        """Return the elementwise maximum over the processes."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def run_on_main_process[Value](self, function: Callable[[], Value]) -> Value:
        """Call `function` on the main process, and broadcast its result or its `FacetrainError`."""
        result: Any = None
        try:
            result = function() if self.is_main_process else None
        except FacetrainError as error:
            result = error
        if isinstance(result := self.all_gather(result)[0], FacetrainError):
            raise result
        return result
