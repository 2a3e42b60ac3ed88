"""The steps of the loop in run.py, on one process or many. No files and no printing."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict

from lora_ffn.adapters.names import renamed
from lora_ffn.config.train import TrainConfig
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.corpus import Corpus
from lora_ffn.distributed.data_parallel import DataParallel
from lora_ffn.distributed.world import World
from lora_ffn.engine.base import Engine
from lora_ffn.engine.batch import Batch
from lora_ffn.engine.patching import patched
from lora_ffn.engine.select import open_engine
from lora_ffn.engine.tree import tree_size
from lora_ffn.errors import LoraFfnError
from lora_ffn.generation.choose import NotFinite
from lora_ffn.model.hardware import seeded
from lora_ffn.objectives.context import Context, MakeWork, Work
from lora_ffn.objectives.reference import Reference, ReferenceSums
from lora_ffn.optimizers import OPTIMIZERS, MakeOptimizer
from lora_ffn.optimizers.pairs import lora_pairs
from lora_ffn.optimizers.state import OptimizerState, load_state, save_state
from lora_ffn.optimizers.token_rows import add_token_rows
from lora_ffn.runs.log import Step
from lora_ffn.training.schedule import Schedule

Tensors = dict[str, torch.Tensor]

FIRST_LOSS_SCALE = 2.0**14
LOSS_SCALE_DOUBLES_EVERY = 200
EVAL_ROWS_AT_ONCE = 256
CALIBRATION_STEPS = 4
SAMPLING = 2**31  # in a seed's keys, in place of a rank


class Diverged(LoraFfnError):
    """A loss or a gradient is NaN or infinite."""

    @classmethod
    def at(cls, step: int, figure: str) -> "Diverged":
        return cls(
            f"Training diverged: at step {step} the {figure} is not a finite number. "
            "Lower --lr, or if the base runs in float16, pass --dtype float32."
        )


@dataclass(frozen=True)
class TrainerState:
    """All that a run needs to continue, copied to the CPU. It does not depend on the number of processes."""

    adapter: Tensors
    optimizer: OptimizerState
    log: list[Step]
    loss_scale: float


def seed_of(*keys: int) -> int:
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def longest_row(corpus: Corpus, held_out: Corpus | None, config: TrainConfig) -> int:
    """In tokens, with any reply that is sampled for it."""
    return max(corpus.longest, held_out.longest if held_out else 0) + (config.max_new_tokens or 0)


def _parts(held_out: Corpus) -> dict[tuple[int, ...], int]:
    """The rows that are evaluated at once, with their source's number, or 0 where sources are not told apart."""
    sources = held_out.by_source() or {0: np.arange(len(held_out))}
    return {part: source for source, rows in sources.items() for part in batched(rows.tolist(), EVAL_ROWS_AT_ONCE)}


class Trainer:
    """Updates a model's adapters. With several processes, all make the same calls in the same order."""

    def __init__(
        self,
        model: PeftModel,
        corpus: Corpus,
        config: TrainConfig,
        world: World,
        chat: ChatFormat,
        objective: MakeWork,
        held_out: Corpus | None = None,
        first: "Trainer | None" = None,
        make_optimizer: MakeOptimizer | None = None,
        exact: bool = True,
    ) -> None:
        """`first` is an earlier trainer of this model on these rows, whose engine and reference serve again."""
        self.model, self.corpus, self.config, self.world, self.held_out = model, corpus, config, world, held_out
        self.schedule = Schedule(config, len(corpus))
        self.log: list[Step] = []
        self.rollouts: list[dict[str, Any]] = []
        """The latest step's."""
        self.names: dict[torch.Tensor, str] = {p: name for name, p in model.named_parameters() if p.requires_grad}
        if world.size > 1:
            self.load_adapter(world.from_main(self.adapter))
        longest = longest_row(corpus, held_out, config)
        rows = corpus.select(self.schedule.rows(1))
        tokens = self.schedule.steps * tree_size([example for row in rows for example in row]) // world.size
        self.engine: Engine = (
            first.engine
            if first
            else open_engine(model, config, longest=longest, tokens=tokens, together=world.size > 1, exact=exact)
        )
        self.engine.temperature = config.temperature or 1.0
        self.policy = DataParallel(self.engine, world) if world.size > 1 else self.engine
        self.chat, self.objective = chat, objective
        start = self.names if config.init_adapter else ()
        self.reference: Reference = first.reference if first else Reference(self.policy, start)
        first_epoch = partial(map, self.schedule.rows, range(1, self.schedule.steps_per_epoch + 1))
        self._trained: ReferenceSums = first._trained if first else ReferenceSums(self.reference, corpus, first_epoch)
        self._held_out = ReferenceSums(self.reference, held_out, partial(_parts, held_out)) if held_out else None
        self.optimizer = (make_optimizer or OPTIMIZERS[config.optimizer])(lora_pairs(model), config)
        add_token_rows(self.optimizer, model, config.lr or 1)
        self.scales_loss = model.get_input_embeddings().weight.dtype == torch.float16
        self.loss_scale = FIRST_LOSS_SCALE if self.scales_loss else 1.0

    @property
    def finished(self) -> bool:
        return len(self.log) >= self.schedule.steps

    def step(self) -> Step:
        """Run the next optimizer step and add it to the log."""
        start, number = time.perf_counter(), len(self.log) + 1
        if number == 1 and hasattr(self.optimizer, "calibrate"):
            self._calibrate(self.optimizer)
        rows = self.schedule.rows(number)
        work = self._work(self._trained, rows, number)
        figures, self.loss_scale = self._gradients(work.batch, number)
        lr = self.schedule.lr(number)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("lr_multiple", 1)
        if work.batch.groups:  # momentum alone would still give Muon a step of full size
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.rollouts = work.rollouts
        figures |= {"step": number, "lr": lr, "tokens": int(self.corpus.tokens[rows].sum())} | work.figures
        self.log.append(Step.of(figures | {"seconds": time.perf_counter() - start}))
        return self.log[-1]

    def evaluate(self) -> float:
        """The objective's loss on the held-out rows."""
        return self.held_out_figures()["loss"]

    def held_out_figures(self) -> dict[str, float]:
        """All the objective's figures on the held-out rows, and as "loss/1" and so on, on those of each source."""
        assert self._held_out is not None
        totals: dict[str, float] = defaultdict(float)
        counts: dict[str, float] = defaultdict(float)
        for rows, source in _parts(self._held_out.corpus).items():
            work = self._work(self._held_out, rows, None)
            measured = work.batch.evaluate(self.policy) if work.batch.groups else {}
            for name, value in (measured | work.figures).items():
                for key in (name, f"{name}/{source}") if source else (name,):
                    totals[key] += float(value) * work.batch.count
                    counts[key] += work.batch.count
        if not math.isfinite(totals["loss"]):
            raise Diverged.at(len(self.log), "held-out loss")
        return {name: total / counts[name] for name, total in totals.items()}

    def adapter(self) -> Tensors:
        """A copy of the adapter's weights, named as in PEFT's file."""
        weights = {name: p.detach().to("cpu", copy=True) for p, name in self.names.items()}
        return get_peft_model_state_dict(self.model, weights, save_embedding_layers=False)

    def load_adapter(self, weights: Tensors) -> None:
        set_peft_model_state_dict(self.model, renamed(weights, self.model))

    def state(self) -> TrainerState:
        return TrainerState(self.adapter(), save_state(self.optimizer, self.names), list(self.log), self.loss_scale)

    def load(self, state: TrainerState) -> None:
        self.load_adapter(state.adapter)
        load_state(self.optimizer, self.names, state.optimizer)
        self.log[:], self.loss_scale = state.log, state.loss_scale

    def _work(self, sums: ReferenceSums, rows: Sequence[int], number: int | None) -> Work:
        """The objective's work on some rows of a corpus, for the step of that `number` or for evaluation."""
        shared = self.config, self.chat, self.world, self.engine, self.policy, self.reference
        seed = seed_of(self.config.seed, number or 0, SAMPLING)
        context = Context(*shared, partial(sums, rows), len(self.log), self.schedule.steps, number is None, seed)
        try:
            return self.objective(sums.corpus.select(rows), context)
        except NotFinite:
            raise Diverged.at(number or len(self.log), "model's output") from None

    def _calibrate(self, optimizer: Any) -> None:
        """On the rows of a few steps, drawn at random even where training keeps a sorted file's order."""
        count = min(len(self.corpus), CALIBRATION_STEPS * self.config.batch_size)
        rows = np.random.RandomState(seed_of(self.config.seed)).permutation(len(self.corpus))[:count]
        with patched([(self.engine, "poll", lambda: None)]):  # no process may leave before the exchange below
            optimizer.calibrate(self.engine, (example for row in self.corpus.select(rows) for example in row))
        if self.world.size > 1:  # their rounding may differ
            self.load(self.world.from_main(self.state))

    def _gradients(self, batch: Batch, number: int) -> tuple[dict[str, float], float]:
        """Leave the clipped gradient of the batch's loss in `.grad`. Returns its figures, and the loss scale."""
        scale = self.loss_scale * (2 if self.scales_loss and number % LOSS_SCALE_DOUBLES_EVERY == 0 else 1)
        while True:
            with seeded(self.world.device, seed_of(self.config.seed, number, self.world.rank)):
                metrics = self.policy.backward(batch, scale) or {"loss": torch.zeros((), device=self.world.device)}
            gradients = [p.grad for p in self.names if p.grad is not None]
            if scale != 1:
                torch._foreach_div_(gradients, scale)
            metrics["grad_norm"] = torch.nn.utils.get_total_norm(gradients)
            if self.config.max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(list(self.names), self.config.max_grad_norm, metrics["grad_norm"])
            values = torch.stack(list(metrics.values())).tolist()  # one process waits for its device only here
            figures = dict(zip(metrics, values, strict=True))
            if not math.isfinite(figures["loss"]):
                raise Diverged.at(number, "loss")
            if math.isfinite(figures["grad_norm"]):
                return figures, scale
            if scale <= 1:
                raise Diverged.at(number, "gradient")
            scale /= 2  # float16 overflowed. Repeating the step, rather than skipping it, loses no rows.
