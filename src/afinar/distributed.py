"""Several processes that torchrun started, working on one job.

Each function also works in a process that is alone, so callers have one code path. Every process
must make the same calls in the same order. Importing this module does not import torch.
"""

import atexit
import functools
import heapq
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from afinar.checkpoint.scheduler import chosen_threads, thread_count, use_threads
from afinar.errors import AfinarError, InputError
from afinar.wording import counted

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


def launched() -> bool:
    """Whether this is one of several processes. Some clusters set the size in every shell."""
    return "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def _group() -> Any:
    """torch.distributed, once the processes have joined."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def count() -> int:
    return int(_group().get_world_size()) if _group() else 1


def rank() -> int:
    """This process's number. The first, 0, is the one that writes and shows progress."""
    if _group():
        return int(_group().get_rank())
    return int(os.environ["RANK"]) if launched() else 0


def count_on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if launched() else 1


@contextmanager
def joined() -> Iterator[None]:
    """Meet the other processes, if there are any, and take a GPU and a share of the cores."""
    if not launched():
        yield
        return
    import torch
    import torch.distributed as dist

    # torchrun sets 1 where the user set nothing, which would leave most cores idle.
    asked = int(os.environ.get("OMP_NUM_THREADS", "1"))
    cores = asked if asked > 1 else max(1, thread_count() // count_on_this_machine())
    try:
        if not dist.is_initialized():
            has_gpus = torch.cuda.is_available() and dist.is_nccl_available()
            if has_gpus:
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            # Flags and objects go through gloo, and so never wait for a GPU.
            dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpus else "gloo")
            atexit.register(_leave)
        with use_threads(chosen_threads() or cores):
            yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise AfinarError(
            f"Process {rank()} lost touch with the others: one of them has stopped, or the "
            "network failed. That process's own output has the cause. A training run's last "
            "checkpoint is whole, and --resume continues from it."
        ) from error


def _leave() -> None:
    if _group():
        _group().destroy_process_group()


def check_device(device: "torch.device") -> None:
    """Refuse a device that this process would have to share with another."""
    import torch

    if count() == 1 or device.type == "cpu":
        return
    if device.type != "cuda":
        raise InputError(f"Several processes cannot work on {device.type}. Give --device cpu.")
    if device.index not in (None, torch.cuda.current_device()):
        raise InputError(f"Each process takes its own GPU: give --device cuda, not {device}.")
    if (processes := count_on_this_machine()) > (gpus := torch.cuda.device_count()):
        raise InputError(
            f"{processes} processes cannot share {counted(gpus, 'GPU')}. "
            f"Give --nproc-per-node {gpus}."
        )


def share_out(costs: Sequence[int], processes: int) -> list[list[int]]:
    """For each process, the indices of its items, in order, so that the totals are about equal.

    The dearest item left goes to whoever has least. A process may get none.

    >>> share_out([5, 1, 9, 3], 2)
    [[2], [0, 1, 3]]
    """
    shares: list[list[int]] = [[] for _ in range(processes)]
    loads = [(0, process) for process in range(processes)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, process = loads[0]
        heapq.heapreplace(loads, (load + costs[index], process))
        shares[process].append(index)
    return [sorted(share) for share in shares]


def gather(value: T) -> list[T]:
    """Each process's value, by rank."""
    values = [value] * count()
    if count() > 1:
        _group().all_gather_object(values, value)
    return values


def on_first(work: Callable[[], T]) -> T:
    """Do `work` in the first process alone. Each process gets its result, or its error."""
    if count() == 1:
        return work()
    group = _patient_group(_group().group.WORLD)
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [work()]
        except AfinarError as error:
            outcome = [(InputError if isinstance(error, InputError) else AfinarError)(str(error))]
    _group().broadcast_object_list(outcome, src=0, group=group)
    result: T = outcome[0]
    if isinstance(result, AfinarError):
        raise result
    return result


@functools.cache
def _patient_group(world: object) -> Any:
    """Writing a large model can outlast torch's timeout. A death still ends the wait at once."""
    return _group().new_group(backend="gloo", timeout=timedelta(days=1))


def anywhere(flags: Sequence[bool]) -> list[bool]:
    """For each flag, whether it is set in any process."""
    if count() == 1:
        return list(flags)
    import torch

    votes = torch.tensor(flags, dtype=torch.uint8)
    _group().all_reduce(votes, _group().ReduceOp.MAX)
    return [bool(vote) for vote in votes.tolist()]


def average(tensor: "torch.Tensor") -> "torch.Tensor":
    """Replace the tensor by its mean over the processes."""
    if count() > 1:
        _group().all_reduce(tensor)
        tensor /= count()
    return tensor


def from_first(tensor: "torch.Tensor") -> "torch.Tensor":
    """Replace the tensor by the first process's."""
    if count() > 1:
        _group().broadcast(tensor, src=0)
    return tensor
