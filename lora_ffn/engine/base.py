"""What both engines share: micro-batches in turn, activation checkpointing, and recovery from lack of memory."""

import logging
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lora_ffn.adapters.attach import switched
from lora_ffn.config.engine import EngineOptions
from lora_ffn.data.example import IGNORE, Example
from lora_ffn.engine.batch import ACTIVE, Batch, Group, Metrics
from lora_ffn.engine.contention import yield_if_contended
from lora_ffn.engine.patching import patched
from lora_ffn.engine.shortage import Shortage
from lora_ffn.engine.tree import Tree, build_tree
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.hardware import fork_rng, is_out_of_memory, release_cached_memory
from lora_ffn.model.layout import find_layout

Place = tuple[int, int]  # a group's index, and an example's within it

_FILLER = Example([0, 0], [IGNORE, 0])


class Abandoned(Exception):
    """Raised by `engine.poll` on any process to abandon the step on all of them. The step leaves no trace."""


class Engine(ABC):
    """Examples in, log-probabilities and gradients out. The model is the stock model again between calls."""

    name: str

    def __init__(self, model: Any, options: EngineOptions) -> None:
        self.model = model
        self.options = options.replace(engine=self.name)
        self.layout = find_layout(model)
        self.device: torch.device = model.get_input_embeddings().weight.device
        self.dtype: torch.dtype = model.get_input_embeddings().weight.dtype
        self.sharded = any(hasattr(module, "unshard") for module in model.modules())
        self.trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.poll: Callable[[], None] = lambda: None
        """Called at each layer, forward and backward. It may raise to abandon the step."""
        self.temperature = 1.0
        """Log-probabilities are those of the logits divided by this."""
        self.shortage = Shortage()

    def logprobs(self, examples: Sequence[Example], *, adapter: str | None = ACTIVE) -> list[Tensor]:
        """For each example, the log-probabilities of its labels, without dropout or gradients. None: the base."""
        groups = [[example] for example in examples]
        with nullcontext() if adapter == ACTIVE else switched(self.model, adapter):
            found = self._in_memory(lambda: self._logprobs(groups, self._passes(groups, False), False), groups)
        return [found[i, 0] for i in range(len(examples))]

    def backward(self, batch: Batch, loss_scale: float = 1.0) -> Metrics:
        """The batch's figures. Sets every adapter's `.grad` to the gradient of `loss_scale` times its loss."""
        return self._in_memory(partial(self.attempt, batch, loss_scale, training=batch.dropout), batch.groups)

    def visit(self, examples: Sequence[Example], begin: Callable[[Tree], None]) -> None:
        """Send every token through the layers' own modules in eval mode, for the sake of their hooks.

        Before each pass, `begin` gets its tree. A token there has one label for each example that holds it.
        """
        with self._mode(training=False, gradients=False):
            # A tree holds the tokens that predict a label, so each token is given one.
            rows = [Example([*example.input_ids, 0], [IGNORE] + [0] * len(example.input_ids)) for example in examples]
            for places in self._visits(rows):
                begin(tree := build_tree([rows[i] for i, _ in places]))
                self._visit(tree)

    def attempt(self, batch: Batch, loss_scale: float, training: bool) -> Metrics:
        """`backward` in either mode, with no recovery from lack of memory."""
        for parameter in self.trainable:
            parameter.grad = torch.zeros_like(parameter)
        groups, passes = batch.groups, self._passes(batch.groups, training)
        # A group too large for one pass gets its log-probabilities first. Each of its passes then sees the whole group,
        # and differentiates its own part. Those passes come first both times, and so draw the same dropout masks.
        passes_of = Counter(group for places in passes for group in dict(places))
        twice = [places for places in passes if any(passes_of[group] > 1 for group, _ in places)]
        with fork_rng(self.device):
            known = self._logprobs(groups, twice, training) if twice or self.sharded else {}
        metrics: dict[int, Metrics] = {}
        with self._mode(training, gradients=True):
            fillers = self._fillers(len(passes))
            for places in sorted(passes, key=lambda places: places not in twice):
                with self._forward([groups[group][i] for group, i in places], training) as logprobs:
                    found = known | dict(zip(places, logprobs, strict=True))
                    own = {g: batch.loss(g, [found[g, i] for i in range(len(groups[g]))]) for g in dict(places)}
                    # The zero is for a loss that ignores all of this pass's examples.
                    total = torch.stack([0 * logprobs[0].sum(), *(m["loss"] for m in own.values())]).sum()
                    (total * (loss_scale / batch.count)).backward()
                metrics |= {group: {name: x.detach() for name, x in own[group].items()} for group in own}
            for _ in fillers:
                with self._forward([_FILLER], training) as [logprob]:
                    (0 * logprob.sum()).backward()
        return batch.mean(metrics.values())

    @property
    def description(self) -> str:
        return f"{self.name} (the stock model, a row at a time)"

    @property
    def kept_tokens(self) -> int:
        """A pass of more tokens is checkpointed."""
        above = self.options.checkpoint_above
        chosen = {"on": 0, "off": sys.maxsize, "auto": sys.maxsize if above is None else above}
        return min(chosen[self.options.activation_checkpointing], self.shortage.kept_tokens)

    def _release_spare_memory(self) -> str | None:
        """Give up what is held only for speed, and name it."""
        return None

    @abstractmethod
    def _passes(self, groups: Sequence[Group], training: bool) -> list[list[Place]]:
        """The examples of each pass."""

    @abstractmethod
    def _forward(self, examples: list[Example], training: bool) -> AbstractContextManager[Sequence[Tensor]]:
        """Each example's label log-probabilities, from one pass. Its backward pass must run inside the block."""

    def _logprobs(self, groups: Sequence[Group], passes: list[list[Place]], training: bool) -> dict[Place, Tensor]:
        found: dict[Place, Tensor] = {}
        with self._mode(training, gradients=False):
            for places in [*passes, *([] for _ in self._fillers(len(passes)))]:
                with self._forward([groups[group][i] for group, i in places] or [_FILLER], training) as logprobs:
                    found.update(zip(places, logprobs, strict=False))
        return found

    def _visits(self, rows: list[Example]) -> list[list[Place]]:
        return [[(index, 0)] for index in range(len(rows))]

    def _visit(self, tree: Tree) -> None:
        self.model(input_ids=torch.from_numpy(tree.tokens).to(self.device)[None], use_cache=False, logits_to_keep=1)

    @contextmanager
    def _mode(self, training: bool, gradients: bool) -> Iterator[None]:
        modes = [(module, "training", training) for module in self.model.modules()]
        layers = [(layer, "forward", partial(self._layer, layer.forward)) for layer in self.layout.layers]
        no_autocast = torch.autocast(self.device.type, enabled=False)
        with patched([*modes, *layers]), torch.set_grad_enabled(gradients), no_autocast:
            yield

    def _fillers(self, own: int) -> range:
        """Every pass gathers sharded weights from all ranks, so all must make equally many."""
        if not self.sharded:
            return range(0)
        count = torch.tensor(own, device=self.device)
        dist.all_reduce(count, dist.ReduceOp.MAX)
        return range(own, int(count))

    def _layer(self, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.poll()
        yield_if_contended()
        if hidden_states.requires_grad:
            hidden_states.register_hook(lambda _: self.poll())
        if torch.is_grad_enabled() and hidden_states.shape[:-1].numel() > self.kept_tokens:
            return checkpoint(partial(forward, **kwargs), hidden_states, *args, use_reentrant=False)
        return forward(hidden_states, *args, **kwargs)

    def _in_memory[T](self, work: Callable[[], T], groups: Sequence[Group]) -> T:
        while True:
            try:
                result = work()
                self.shortage.succeeded()
                return result
            except RuntimeError as error:  # leaving the handler frees the tensors that its traceback holds
                if not is_out_of_memory(error):
                    raise
            self._use_less_memory([len(example.input_ids) for group in groups for example in group])
            release_cached_memory(self.device)

    def _use_less_memory(self, lengths: list[int]) -> None:
        if self.sharded:  # the other ranks are in the middle of a pass, so this one cannot start again
            raise LoraFfnError("Out of memory. Lower --micro-batch-tokens, or pass --activation-checkpointing on.")
        tokens = min(self.options.micro_batch_tokens or sys.maxsize, self.shortage.pass_tokens, sum(lengths))
        if spare := self._release_spare_memory():
            remedy = f"without {spare}"
        elif self.name == "fast" and tokens > max(lengths):
            self.shortage.lower(pass_tokens=tokens // 2)
            remedy = f"with micro-batches of {tokens // 2:,} tokens"
        elif self.kept_tokens:
            self.shortage.lower(kept_tokens=0)
            remedy = "with activation checkpointing"
        else:
            raise LoraFfnError(
                f"Out of memory on one row of {max(lengths):,} tokens. Lower --max-length, or pass --quantize nf4."
            )
        logging.getLogger(__name__).warning("Out of memory. Repeating the step %s.", remedy)
