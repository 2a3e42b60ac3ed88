"""What both engines share: micro-batches in turn, activation checkpointing, and recovery from lack of memory."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lora_ffn.config.engine import EngineOptions
from lora_ffn.data.example import IGNORE, Example
from lora_ffn.engine.transfer import upload
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.hardware import is_out_of_memory, release_cached_memory
from lora_ffn.model.layout import find_layout

Patch = tuple[Any, str, Any]  # an object, the name of an attribute, and its value for the time being

_FILLER = Example([0, 0], [IGNORE, 0])


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Set instance attributes, and afterwards leave each object exactly as it was."""
    absent = object()
    undo = []
    try:
        for owner, name, value in patches:
            attributes = owner.__dict__
            undo.append((attributes, name, attributes.get(name, absent)))
            attributes[name] = value
        yield
    finally:
        for attributes, name, value in reversed(undo):
            if value is absent:
                del attributes[name]
            else:
                attributes[name] = value


class Engine(ABC):
    """Examples in, each one's summed loss out. The model is the stock model again between calls."""

    name: str
    description: str

    def __init__(self, model: Any, options: EngineOptions) -> None:
        self.model = model
        self.options = options.replace(engine=self.name)
        self.layout = find_layout(model)
        self.device: torch.device = model.get_input_embeddings().weight.device
        self.sharded = any(hasattr(module, "unshard") for module in model.modules())
        self.trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.poll: Callable[[], None] = lambda: None
        """Called at each layer, forward and backward. It may raise to abandon the step."""

    def backward(self, examples: Sequence[Example], scale: float) -> Tensor:
        """Each example's summed loss. Sets every adapter's `.grad` to the gradient of `scale` times their total."""
        return self._run_in_memory(examples, scale)

    def losses(self, examples: Sequence[Example]) -> Tensor:
        """Each example's summed loss, without dropout or gradients."""
        return self._run_in_memory(examples, None)

    def visit(self, examples: Sequence[Example], begin: Callable[[Tensor], None]) -> None:
        """Send every token through the layers' own modules in eval mode, for the sake of their hooks.

        Before each pass, `begin` gets the number of examples that each of its tokens stands for.
        """
        with self._mode(training=False, gradients=False):
            self._visit(examples, begin)

    def run(self, examples: Sequence[Example], scale: float | None, training: bool) -> Tensor:
        """One attempt at `backward`, or at `losses` if there is no `scale`."""
        if scale is not None:
            for parameter in self.trainable:
                parameter.grad = torch.zeros_like(parameter)
        batches = self._micro_batches(examples, training)
        losses = [torch.zeros(0, device=self.device)]
        with self._mode(training, gradients=scale is not None):
            fillers = self._most_passes(len(batches)) - len(batches)
            losses += [self._pass([examples[i] for i in batch], scale, training) for batch in batches]
            for _ in range(fillers):
                self._pass([_FILLER], None if scale is None else 0.0, training)
        order = np.argsort([i for batch in batches for i in batch])
        return torch.cat(losses)[upload(order, self.device)]

    @abstractmethod
    def _micro_batches(self, examples: Sequence[Example], training: bool) -> list[list[int]]:
        """The indices of the examples in each pass."""

    @abstractmethod
    def _pass(self, examples: list[Example], scale: float | None, training: bool) -> Tensor:
        """One forward pass, and given a `scale` one backward pass that adds to the gradients."""

    def _visit(self, examples: Sequence[Example], begin: Callable[[Tensor], None]) -> None:
        for example in examples:
            begin(torch.ones(len(example.input_ids), device=self.device))
            ids = torch.tensor([example.input_ids], device=self.device)
            self.model(input_ids=ids, use_cache=False, logits_to_keep=1)

    @contextmanager
    def _mode(self, training: bool, gradients: bool) -> Iterator[None]:
        modes = [(module, "training", training) for module in self.model.modules()]
        layers = [(layer, "forward", partial(self._layer, layer.forward)) for layer in self.layout.layers]
        no_autocast = torch.autocast(self.device.type, enabled=False)
        with patched([*modes, *layers]), torch.set_grad_enabled(gradients), no_autocast:
            yield

    def _most_passes(self, own: int) -> int:
        """Every pass gathers sharded weights from all ranks, so all must make equally many."""
        if not self.sharded:
            return own
        count = torch.tensor(own, device=self.device)
        dist.all_reduce(count, dist.ReduceOp.MAX)
        return int(count)

    def _layer(self, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.poll()
        if hidden_states.requires_grad:
            hidden_states.register_hook(lambda _: self.poll())
        if self.options.activation_checkpointing == "on" and torch.is_grad_enabled():
            return checkpoint(partial(forward, **kwargs), hidden_states, *args, use_reentrant=False)
        return forward(hidden_states, *args, **kwargs)

    def _run_in_memory(self, examples: Sequence[Example], scale: float | None) -> Tensor:
        while True:
            try:
                return self.run(examples, scale, training=scale is not None)
            except RuntimeError as error:  # leaving the handler frees the tensors that its traceback holds
                if not is_out_of_memory(error):
                    raise
            self._use_less_memory(examples)
            release_cached_memory(self.device)

    def _use_less_memory(self, examples: Sequence[Example]) -> None:
        lengths = [len(example.input_ids) for example in examples]
        tokens = min(self.options.micro_batch_tokens or sum(lengths), sum(lengths))
        if self.sharded:  # the other ranks are in the middle of a pass, so this one cannot start again
            raise LoraFfnError("Out of memory. Lower --micro-batch-tokens, or pass --activation-checkpointing on.")
        if self.name == "fast" and tokens > max(lengths):
            self.options = self.options.replace(micro_batch_tokens=tokens // 2)
            remedy = f"micro-batches of {tokens // 2:,} tokens"
        elif self.options.activation_checkpointing != "on":
            self.options = self.options.replace(activation_checkpointing="on")
            remedy = "activation checkpointing"
        else:
            raise LoraFfnError(
                f"Out of memory on one row of {max(lengths):,} tokens. Lower --max-length, or pass --quantize nf4."
            )
        logging.getLogger(__name__).warning("Out of memory. Repeating the step with %s.", remedy)
