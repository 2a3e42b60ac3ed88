"""Optimizer steps on one process or many. No files and no printing."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict

from lora_ffn.config.train import TrainConfig
from lora_ffn.data.corpus import Corpus
from lora_ffn.data.example import Example
from lora_ffn.data.tree import share_out
from lora_ffn.engine.base import Engine
from lora_ffn.engine.select import open_engine
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.names import renamed
from lora_ffn.training.log import Step
from lora_ffn.training.schedule import Schedule
from lora_ffn.training.world import World

Tensors = dict[str, torch.Tensor]

FIRST_LOSS_SCALE = 2.0**14
LOSS_SCALE_DOUBLES_EVERY = 200
EVAL_ROWS_AT_ONCE = 256


class Diverged(LoraFfnError):
    """A loss or a gradient is NaN or infinite."""

    @classmethod
    def at(cls, step: int, figure: str) -> "Diverged":
        return cls(
            f"Training diverged: at step {step} the {figure} is not a finite number. "
            "Lower --lr, or if the base runs in float16, pass --dtype float32."
        )


class Abandoned(Exception):
    """Raised by `engine.poll` on any process to abandon the step on all of them. The step leaves no trace."""


@dataclass(frozen=True)
class TrainerState:
    """All that a run needs to continue, copied to the CPU. It does not depend on the number of processes."""

    adapter: Tensors
    optimizer: Tensors
    log: list[Step]
    loss_scale: float


@contextmanager
def seeded(device: torch.device, *keys: int) -> Iterator[None]:
    """Draw random numbers that depend only on `keys`, and leave the caller's generators as they were."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield


class Trainer:
    """AdamW on a model's adapters. With several processes, all make the same calls in the same order."""

    def __init__(
        self,
        model: PeftModel,
        corpus: Corpus,
        config: TrainConfig,
        world: World,
        held_out: Corpus | None = None,
        engine: Engine | None = None,
    ) -> None:
        """`engine` is one that is open on `model` already, which saves its probe."""
        self.model, self.corpus, self.config, self.world, self.held_out = model, corpus, config, world, held_out
        self.schedule = Schedule(config, len(corpus))
        self.log: list[Step] = []
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if world.size > 1:
            self.load_adapter(world.from_main(self.adapter))
        longest = max(corpus.longest, held_out.longest if held_out else 0)
        self.engine = engine or open_engine(model, config, longest=longest, together=world.size > 1)
        self.optimizer = _adamw(self.parameters, config)
        self.scales_loss = model.get_input_embeddings().weight.dtype == torch.float16
        self.loss_scale = FIRST_LOSS_SCALE if self.scales_loss else 1.0

    @property
    def finished(self) -> bool:
        return len(self.log) >= self.schedule.steps

    def step(self) -> Step:
        """Run the next optimizer step and add it to the log."""
        start, number = time.perf_counter(), len(self.log) + 1
        examples = _examples(self.corpus, self.schedule.rows(number))
        loss, grad_norm, self.loss_scale = self._gradients(examples, number)
        lr = self.schedule.lr(number)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_multiple"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        tokens = sum(len(example.input_ids) for example in examples)
        self.log.append(Step(number, loss, lr, grad_norm, tokens, time.perf_counter() - start))
        return self.log[-1]

    def evaluate(self) -> float:
        """The mean loss over the held-out rows' labelled tokens."""
        assert self.held_out is not None
        total, labels, rows = 0.0, 0, range(len(self.held_out))
        for start in rows[::EVAL_ROWS_AT_ONCE]:
            examples = _examples(self.held_out, rows[start : start + EVAL_ROWS_AT_ONCE])
            total += _read(*self._together(self.engine.losses, examples, exchanged=[]))[0]
            labels += sum(example.label_count for example in examples)
        if not math.isfinite(total):
            raise Diverged.at(len(self.log), "held-out loss")
        return total / labels

    def adapter(self) -> Tensors:
        """A copy of the adapter's weights, named as in PEFT's file."""
        weights = {name: p.detach().to("cpu", copy=True) for name, p in self.parameters.items()}
        return get_peft_model_state_dict(self.model, weights, save_embedding_layers=False)

    def load_adapter(self, weights: Tensors) -> None:
        set_peft_model_state_dict(self.model, renamed(weights, self.model))

    def state(self) -> TrainerState:
        moments = {
            f"{name}/{key}": value.to("cpu", copy=True)
            for name, parameter in self.parameters.items()
            for key, value in self.optimizer.state.get(parameter, {}).items()
        }
        return TrainerState(self.adapter(), moments, list(self.log), self.loss_scale)

    def load(self, state: TrainerState) -> None:
        self.load_adapter(state.adapter)
        self.optimizer.state.clear()
        for path, value in state.optimizer.items():
            name, key = path.split("/")
            self.optimizer.state[self.parameters[name]][key] = value.to(self.parameters[name].device, copy=True)
        self.log, self.loss_scale = list(state.log), state.loss_scale

    def _gradients(self, examples: list[Example], number: int) -> tuple[float, float, float]:
        """Leave the clipped gradient of the step's mean loss in `.grad`. Returns the loss, norm and loss scale."""
        # Counted over the whole step before any pass, so that no split into passes or processes changes the update.
        labels = sum(example.label_count for example in examples)
        scale = self.loss_scale * (2 if self.scales_loss and number % LOSS_SCALE_DOUBLES_EVERY == 0 else 1)
        parameters = list(self.parameters.values())

        def backward(share: list[Example]) -> torch.Tensor:
            with seeded(self.world.device, self.config.seed, number, self.world.rank):
                return self.engine.backward(share, scale / labels)

        while True:
            abandoned, total = self._together(backward, examples, exchanged=parameters)
            gradients = [p.grad for p in parameters if p.grad is not None]
            if scale != 1:
                torch._foreach_div_(gradients, scale)
            size = torch.nn.utils.get_total_norm(gradients)
            if self.config.max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, self.config.max_grad_norm, size)
            loss, norm = _read(abandoned, total, size)  # the step's only wait for the device
            if not math.isfinite(loss):
                raise Diverged.at(number, "loss")
            if math.isfinite(norm):
                return loss / labels, norm, scale
            if scale <= 1:
                raise Diverged.at(number, "gradient")
            scale /= 2  # float16 overflowed. Repeating the step, rather than skipping it, loses no rows.

    def _together(
        self,
        work: Callable[[list[Example]], torch.Tensor],
        examples: list[Example],
        exchanged: list[torch.nn.Parameter],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """How many processes abandoned `work`, and the total loss that it gives for their shares of the examples.

        One exchange carries both, and the gradients of `exchanged`.
        """
        abandoned, loss = torch.zeros(2, device=self.world.device)
        if self.world.size == 1:
            return abandoned, work(examples).sum()
        try:
            loss += work([examples[i] for i in share_out(examples, self.world.size)[self.world.rank]]).sum()
        except Abandoned:
            abandoned += 1
        self.world.add_up([loss, abandoned, *(torch.zeros_like(p) if p.grad is None else p.grad for p in exchanged)])
        return abandoned, loss


def _read(abandoned: torch.Tensor, *figures: torch.Tensor) -> list[float]:
    """Bring the figures to the host in one copy, unless the work that gave them was abandoned."""
    stopped, *values = torch.stack([abandoned, *figures]).tolist()
    if stopped:
        raise Abandoned
    return values


def _examples(corpus: Corpus, rows: Iterable[int]) -> list[Example]:
    return [example for row in rows for example in corpus[row]]


def _adamw(parameters: Tensors, config: TrainConfig) -> torch.optim.AdamW:
    """LoRA+ raises the rate of everything but A, which as in PEFT includes DoRA's magnitudes."""
    groups = [
        {"params": [p for name, p in parameters.items() if "lora_A" in name], "lr_multiple": 1.0},
        {"params": [p for name, p in parameters.items() if "lora_A" not in name], "lr_multiple": config.lora_plus},
    ]
    return torch.optim.AdamW(groups, config.lr, weight_decay=config.weight_decay, fused=True)
