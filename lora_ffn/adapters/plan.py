"""Decide which matrices get adapters of which rank, or refuse. Needs no weights."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import nn

from lora_ffn.adapters import formulas
from lora_ffn.adapters.saved import SavedAdapter, read_adapter
from lora_ffn.adapters.token_rows import tokens_of
from lora_ffn.config.base import flag
from lora_ffn.config.model import AdapterOptions
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.layout import Layout, count_parameters, find_layout
from lora_ffn.model.matrices import Matrix

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdapterPlan:
    targets: list[Matrix]
    rank: int
    alpha: float
    scale: float
    """What multiplies B A."""
    dora: bool
    total_parameters: int
    """Of the base model."""
    activation: str
    saved: SavedAdapter | None = field(default=None, repr=False, compare=False)
    """The adapter to start from."""

    @property
    def tokens(self) -> list[int]:
        """Those that have rows in the adapter to start from."""
        return tokens_of(self.saved.config) if self.saved else []

    @property
    def matrices(self) -> list[str]:
        """What is adapted, for people: "gate W₁ (gate_proj)"."""
        return formulas.labels(self.targets)

    @property
    def formula(self) -> str:
        return formulas.formula(self.targets, dora=self.dora)

    @property
    def formula_with_numbers(self) -> str:
        return formulas.formula(self.targets, self.rank, dora=self.dora)

    @property
    def trainable(self) -> int:
        return formulas.trainable_count(self.targets, self.rank, dora=self.dora)

    @property
    def stored(self) -> int:
        """More than `trainable` where half of a fused matrix is masked."""
        return formulas.stored_count(self.targets, self.rank, dora=self.dora)


def plan_adapters(model: nn.Module, options: AdapterOptions) -> AdapterPlan:
    layout = find_layout(model)
    saved = read_adapter(options.init_adapter, model, layout.matrices) if options.init_adapter else None
    if saved:
        targets, rank, alpha, dora, rslora = _continued(layout, saved, options)
    else:
        targets, dora = formulas.choose(layout.matrices, options), options.dora
        rank, rslora = _rank(targets, options), options.rslora
        alpha = options.alpha * (rank / options.rank) ** (0.5 if options.rslora else 1)
    if options.dropout and any(matrix.experts for matrix in targets):
        raise LoraFfnError("PEFT adds an expert's adapter to its weight, so it has no input to drop. Omit --dropout.")
    check_halves(layout, targets)
    scale = alpha / rank ** (0.5 if rslora else 1)
    return AdapterPlan(targets, rank, alpha, scale, dora, count_parameters(model), layout.activation, saved)


def check_halves(layout: Layout, targets: Sequence[Matrix]) -> None:
    if any(m.masked for m in targets) and not all(getattr(ffn.module, "is_concatenated", True) for ffn in layout.ffns):
        raise LoraFfnError(
            "This model interleaves the rows of gate and up in one matrix, and adapting one of them alone is not "
            "supported there. Use --strategy gate_up."
        )


def _rank(targets: Sequence[Matrix], options: AdapterOptions) -> int:
    if options.budget is None:
        return options.rank
    if rank := formulas.rank_within(targets, options.budget, dora=options.dora):
        return rank
    raise LoraFfnError(
        f"--budget {options.budget} is too small: {options.strategy} trains "
        f"{formulas.trainable_count(targets, 1, dora=options.dora):,} parameters at rank 1. "
        "Raise it, or adapt fewer matrices or --layers."
    )


def _continued(
    layout: Layout, saved: SavedAdapter, options: AdapterOptions
) -> tuple[list[Matrix], int, float, bool, bool]:
    """The targets, rank, alpha, and DoRA and rsLoRA settings of a saved adapter."""
    config, targets, folder = saved.config, saved.targets, options.init_adapter
    if saved.untrained and options.strategy in ("minimal", "minimal_up"):
        halves = {matrix.path: matrix for matrix in formulas.select(layout.matrices, options.strategy)}
        targets = [halves.get(matrix.path, matrix) for matrix in targets]
    kept = {"rank": config.r, "alpha": config.lora_alpha, "rslora": config.use_rslora, "dora": config.use_dora}
    for name, value in kept.items():
        if getattr(options, name) not in (value, AdapterOptions.model_fields[name].default):
            logger.warning("%s has no effect: the adapter in %s keeps its own, %s.", flag(name), folder, value)
    return targets, config.r, config.lora_alpha, config.use_dora, config.use_rslora
