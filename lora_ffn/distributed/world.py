"""The processes that train one adapter together."""

import atexit
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import get_int_from_env, parse_flag_from_env

from lora_ffn.errors import LoraFfnError
from lora_ffn.model.hardware import default_device


@dataclass(frozen=True)
class World:
    """This process among its peers. `World(device)` is a process that trains alone, however it was launched."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def holding(self, loaded: Any) -> "World":
        """A loaded model trains where it is."""
        if loaded is None:
            return self
        if self.size > 1 and loaded.device.type != self.device.type:
            raise LoraFfnError(f"The model is on {loaded.device}, and this process uses {self.device}. Move it there.")
        return replace(self, device=loaded.device)

    def all_reduce(self, tensors: list[torch.Tensor]) -> None:
        """Replace each tensor by its sum over the processes, in one exchange."""
        if self.size == 1:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with _peers():
            dist.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))

    def gather[T](self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            with _peers():
                dist.all_gather_object(values, value)
        return values

    def from_main[T](self, work: Callable[[], T]) -> T:
        """Do `work` on the main process only. Every process gets its result, or its `LoraFfnError`."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [work()]
            except LoraFfnError as error:
                outcome = [error]
        with _peers():
            dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], LoraFfnError):
            raise outcome[0]
        return outcome[0]


def join_world() -> World:
    """Meet the processes that `accelerate launch` or `torchrun` started along with this one, if any."""
    device = torch.device("cpu") if parse_flag_from_env("ACCELERATE_USE_CPU") else default_device()
    launched = get_int_from_env(["WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"], 1)
    joined = dist.is_available() and dist.is_initialized()
    if launched == 1 and not joined:
        if "WORLD_SIZE" not in os.environ and get_int_from_env(["SLURM_STEP_NUM_TASKS"], 1) > 1:
            logging.getLogger(__name__).warning(
                "srun started several tasks, and each trains an adapter of its own. "
                "To train one together, start them through accelerate, as recipes/slurm.sh does."
            )
        return World(device)
    advice = "Start them with `accelerate launch` or `torchrun`, or unset WORLD_SIZE to train alone."
    try:
        # Without cpu=True, accelerate lets processes on the CPU train apart.
        state = PartialState(cpu=device.type in ("cpu", "mps"))
    except (ValueError, RuntimeError) as error:
        raise LoraFfnError(f"The {launched} processes cannot meet: {error}. {advice}") from None
    if state.num_processes < launched:
        raise LoraFfnError(f"{launched} processes were started, but they would train apart. {advice}")
    if not joined:
        atexit.register(state.destroy_process_group)
    return World(state.device, state.process_index, state.num_processes)


@contextmanager
def _peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LoraFfnError(
            f"Lost contact with another process, whose own message says why. --resume continues the run. ({error})"
        ) from None
