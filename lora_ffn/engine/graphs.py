"""CUDA graphs of the layers' forward and backward pass.

A GPU finishes a small pass's kernels sooner than Python can launch them. A graph launches them all in one call, but
serves only one shape, so passes are padded to a few sizes.
"""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lora_ffn.engine.patching import patched

MOST_GRAPHS = 64


def padded_size(tokens: int) -> int:
    """The next of eight sizes an octave, in whole tiles of the matrix kernels."""
    step = max(128, 2 ** (tokens.bit_length() - 4))
    return -(-tokens // step) * step


@dataclass(frozen=True)
class _Captured:
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    states: Tensor  # the forward graph's output, and then the backward graph's input
    gradients: list[Tensor]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, captured: _Captured, nodes: Tensor, *trainable: Tensor) -> Tensor:
        captured.forward.replay()
        ctx.captured, ctx.nodes = captured, nodes
        return captured.states.index_select(0, nodes)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ctx.captured.states.zero_().index_copy_(0, ctx.nodes, grads[0])
        ctx.captured.backward.replay()
        return None, None, *ctx.captured.gradients


class Graphs:
    """All share their memory, so each forward pass must have its backward pass before the next."""

    def __init__(self, model: nn.Module, trainable: list[Any]) -> None:
        self.trainable, wanted = trainable, set(trainable)
        self.owners = [module for module in model.modules() if wanted.intersection(module._parameters.values())]
        self.gradients = [torch.empty_like(parameter) for parameter in trainable]
        self.stream, self.pool = torch.cuda.Stream(trainable[0].device), torch.cuda.graph_pool_handle()
        self.captured: dict[Hashable, _Captured] = {}

    def states(self, layers: Callable[..., Tensor], inputs: Sequence[Tensor], nodes: Tensor, key: Hashable) -> Tensor:
        """`layers(*inputs)[nodes]`, recorded by autograd. `key` holds all else that `layers` depends on."""
        key = key, *(x.shape for x in inputs), *(parameter.data_ptr() for parameter in self.trainable)
        if key in self.captured:
            for static, x in zip(self.captured[key].inputs, inputs, strict=True):
                static.copy_(x)
        elif len(self.captured) < MOST_GRAPHS:
            self.captured[key] = self._capture(layers, inputs)
        else:
            return layers(*inputs).index_select(0, nodes)
        return _Replay.apply(self.captured[key], nodes, *self.trainable)

    def _capture(self, layers: Callable[..., Tensor], inputs: Sequence[Tensor]) -> _Captured:
        # A parameter that is still in an earlier autograd graph would tie the capture to that graph's stream.
        leaves = {parameter: nn.Parameter(parameter.detach()) for parameter in self.trainable}
        swapped = [
            (m, "_parameters", {name: leaves.get(p, p) for name, p in m._parameters.items()}) for m in self.owners
        ]

        def differentiate(states: Tensor, dstates: Tensor) -> None:
            found = torch.autograd.grad(states, list(leaves.values()), dstates, materialize_grads=True)
            for gradient, new in zip(self.gradients, found, strict=True):
                gradient.copy_(new)

        main = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(main)
        with patched(swapped), torch.cuda.stream(self.stream):
            if not self.captured:  # libraries set themselves up on first use, which cannot be captured
                with _without_waits():
                    differentiate(states := layers(*inputs), torch.zeros_like(states))
            with self._capturing() as forward:
                static = (states := layers(*inputs)).detach().clone()
            with self._capturing() as backward:
                differentiate(states, static)
        main.wait_stream(self.stream)
        return _Captured(forward, backward, inputs, static, self.gradients)

    @contextmanager
    def _capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """`torch.cuda.graph` would also empty the allocator's cache, which costs more than the capture."""
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing another graph would end the capture
        graph.capture_begin(self.pool, capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            if collects:
                gc.enable()
            graph.capture_end()


@contextmanager
def _without_waits() -> Iterator[None]:
    """Raise where the model reads from the device. In a capture that error would be hard to recover from."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
