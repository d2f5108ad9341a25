"""What changes in a run, and how one step changes it."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from afinar import distributed
from afinar.errors import InputError
from afinar.nn import sharding
from afinar.objectives.protocol import Loss
from afinar.optim import clip_gradients
from afinar.training.history import History

Parts = Tensor | Loss | Iterable[Tensor | Loss]
"""A batch's loss, or parts that add up to it."""

_BUCKET_ELEMENTS = 1 << 24
"""Gradients travel in messages of about this size: few, and with little memory for the copy."""


class TrainState:
    def __init__(
        self, module: torch.nn.Module, optimizer: torch.optim.Optimizer, scale_loss: bool
    ) -> None:
        self.module, self.optimizer = module, optimizer
        names = {parameter: name for name, parameter in module.named_parameters()}
        trained = (parameter for group in optimizer.param_groups for parameter in group["params"])
        self.parameters: dict[str, Tensor] = {
            names.get(parameter, str(index)): parameter for index, parameter in enumerate(trained)
        }
        """In the optimizer's order."""
        self.device = next(iter(self.parameters.values())).device
        # With N processes, a row weighs N times as much until the gradients are averaged.
        first_scale = 2.0**16 / distributed.count()
        self.scaler = torch.amp.GradScaler(self.device.type, first_scale, enabled=scale_loss)
        self.history = History()
        self.best: dict[str, Tensor] = {}
        """A copy of this process's part of `weights()`, if the best are kept."""
        self.optimized = dict(self.parameters)
        """What the optimizer updates: of a sharded parameter, a plain view of this process's rows.
        With those it runs its fused kernels, and plans no communication."""
        self.is_sharded = all(map(sharding.is_sharded, self.parameters.values()))
        optimizer.zero_grad()
        if self.is_sharded:
            self.optimized = {name: sharding.local(p) for name, p in self.parameters.items()}
            views = iter(self.optimized.values())
            for group in optimizer.param_groups:
                group["params"] = [next(views).requires_grad_() for _ in group["params"]]
        else:
            for parameter in self.parameters.values():
                distributed.from_first(parameter.detach())

    def weights(self) -> dict[str, Tensor]:
        """The trained parameters, and the buffers, such as BatchNorm's, that change with them."""
        return self.parameters | self._buffers()

    def share_buffers(self) -> None:
        """Give every process the first one's, which are those that a checkpoint holds."""
        for buffer in self._buffers().values():
            distributed.from_first(buffer)

    def _buffers(self) -> dict[str, Tensor]:
        persistent = self.module.state_dict().keys()
        return {name: b for name, b in self.module.named_buffers() if name in persistent}

    def remember_best(self) -> None:
        self.best.clear()  # so that there are never two copies
        self.best |= {name: sharding.local(w).clone() for name, w in self.weights().items()}

    def restore_best(self) -> None:
        for name, weight in self.weights().items():
            sharding.local(weight).copy_(self.best[name])

    def differentiate(self, loss: Parts, metrics: Sequence[str], max_norm: float | None) -> Tensor:
        """Find the clipped gradient, averaged over the processes.

        Returns the gradient's norm and then this process's loss and metrics, still on the device.
        """
        total = torch.zeros(1 + len(metrics), device=self.device)
        for part in [loss] if isinstance(loss, Tensor | Loss) else loss:
            part = part if isinstance(part, Loss) else Loss(part)
            self.scaler.scale(part.value).backward()
            for figure, value in zip(total, figures_of(part, metrics), strict=True):
                figure += value.detach().reshape(())
        optimized = list(self.optimized.values())
        if self.is_sharded:
            self._take_sharded_gradients()  # FSDP has averaged them
        elif distributed.count() > 1:
            _average_gradients(optimized)
        self.scaler.scale(total)  # makes the scale, in a process that had no part
        self.scaler.unscale_(self.optimizer)
        clip = _clip_parts if self.is_sharded else clip_gradients
        return torch.cat([clip(optimized, max_norm).to(total)[None], total])

    def update(self) -> None:
        """With loss scaling, a gradient that overflowed only lowers the scale."""
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def _take_sharded_gradients(self) -> None:
        views = list(self.optimized.values())
        for parameter, view in zip(self.parameters.values(), views, strict=True):
            if parameter.grad is not None:
                view.grad, parameter.grad = sharding.local(parameter.grad), None
        if self.scaler.is_enabled():  # an overflow anywhere must show everywhere: 0 × inf is NaN
            gradients = (view.grad for view in views if view.grad is not None)
            max(gradients, key=Tensor.numel).add_(0 * _joint_norm(views))


def figures_of(loss: Loss, metrics: Sequence[str]) -> list[Tensor]:
    if loss.metrics.keys() != set(metrics):
        raise InputError(
            f"A loss has the metrics {[*loss.metrics]}, and fit was given {[*metrics]}."
        )
    return [loss.value, *(loss.metrics[name] for name in metrics)]


def _clip_parts(views: Sequence[Tensor], max_norm: float | None) -> Tensor:
    """`clip_gradients`, for a gradient of which each process has a part."""
    norm = _joint_norm(views)
    if max_norm is not None:
        torch.nn.utils.clip_grads_with_norm_(views, max_norm, norm)
    return norm


def _joint_norm(views: Sequence[Tensor]) -> Tensor:
    """Of the gradient's parts in all processes."""
    squared = clip_gradients(views, None).square()
    return (distributed.average(squared) * distributed.count()).sqrt()


def _average_gradients(parameters: Sequence[Tensor]) -> None:
    """Once a step. DistributedDataParallel would need each process to run a micro-batch."""
    used = distributed.anywhere([parameter.grad is not None for parameter in parameters])
    gradients = []
    for parameter, is_used in zip(parameters, used, strict=True):
        if is_used:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
    for bucket in _buckets(gradients):
        mean = distributed.average(torch.cat([gradient.ravel() for gradient in bucket]))
        for gradient, part in zip(bucket, mean.split([g.numel() for g in bucket]), strict=True):
            gradient.copy_(part.view(gradient.shape))


def _buckets(tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    start, filled = 0, 0
    for stop, tensor in enumerate(tensors, 1):
        filled += tensor.numel()
        if filled >= _BUCKET_ELEMENTS or stop == len(tensors):
            yield tensors[start:stop]
            start, filled = stop, 0
