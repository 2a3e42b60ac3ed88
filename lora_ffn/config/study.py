"""The options of a study: those of a training run, and what to vary."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lora_ffn.config.base import Options, flag
from lora_ffn.config.strategies import Strategy
from lora_ffn.config.train import TrainConfig

MOST_SEEDS = 100
_NOT_IN_STUDIES = {
    "eval_every": "it would let the rows that score a trial choose its adapter",
    "patience": "all trials train equally long",
    "shard": "each process trains whole trials by itself",
    "report_to": "trials are reported in report.html and their own metrics.jsonl",
}


class GridOptions(Options):
    """Which trials run. A resumed study may change these."""

    strategies: list[Strategy] = Field(default=["full", "gate_up", "minimal"], min_length=1)
    """The strategies to compare."""
    ranks: list[PositiveInt] = []
    """The ranks to try, each with the alpha that keeps --alpha / --rank. By default --rank."""
    equal: Literal["rank", "parameters"] = "rank"
    """What the strategies have in common. parameters: each gets what --strategy trains at that rank, or just under."""
    variants: dict[str, dict[str, Any]] = {}
    """Named changes of the options, in place of --strategies and --ranks: '{"plain": {}, "dora": {"dora": true}}'."""
    lrs: list[PositiveFloat] = []
    """The learning rates among which each variant chooses. By default Muon searches none, and AdamW three."""


class ScoringOptions(Options):
    """How trials are measured. A resumed study must keep these."""

    metrics: list[str] = ["loss"]
    """What to score, as in eval. The first decides. For preference rows, by default reward_accuracy."""
    choose_rows: NonNegativeInt | None = None
    """Held-out rows that choose rates. By default 1 for every 20 rows trained, from 32 to 256, with --lrs or AdamW."""
    score_rows: PositiveInt = 512
    """The most held-out rows that score the finished trials. None of them chooses."""
    extract: str | None = None
    r"""A regular expression that finds the answer for exact match; its last match counts: '#### (\S+)'."""


class VerdictOptions(Options):
    """How many seeds run, and how their scores become a recommendation. A resumed study may change these."""

    min_seeds: int = Field(default=2, ge=2)
    """Every variant is trained on this many seeds, counted from --seed."""
    max_seeds: int = Field(default=5, ge=2, le=MOST_SEEDS)
    """The variants in a call that is still close get further seeds, up to this many, unless it needs far more."""
    seeds: list[NonNegativeInt] = []
    """Train every variant on exactly these seeds, in place of --min-seeds and --max-seeds."""
    margin: NonNegativeFloat = 0.05
    """A variant is good enough within this share of the best score."""
    confidence: float = Field(default=0.95, ge=0.5, lt=1)
    """The chance that all the intervals hold at once."""
    lower_is_better: bool = False
    """The deciding metric is an error count or a distance. Loss always is."""

    @property
    def seed_counts(self) -> range:
        """The numbers of seeds that a variant may end with."""
        named = len(set(self.seeds))
        return range(named or self.min_seeds, (named or self.max_seeds) + 1)


class StudyConfig(TrainConfig, VerdictOptions, ScoringOptions, GridOptions):
    """Everything that `compare` and `lora-ffn compare` take."""

    output: str | None = None
    """The study folder. By default a new one under runs/."""
    epochs: PositiveFloat | None = None
    """Of each trial. By default 1, or enough for 40 steps. With AdamW, as in train."""
    overwrite: bool = False
    """Replace the study that --output holds."""
    resume: bool = False
    """Continue or extend the study in --output, or else the latest one under runs/."""
    samples: NonNegativeInt = 3
    """Prompts that each variant answers for the report. 0: none."""
    max_new_tokens: PositiveInt | None = None
    """The longest reply. By default half as long again as the longest reference, and for grpo 256."""

    @model_validator(mode="after")
    def _is_a_study(self) -> Self:
        for name, reason in _NOT_IN_STUDIES.items():
            if getattr(self, name):
                raise ValueError(f"A study cannot use {flag(name)}: {reason}. Leave it out.")
        if self.variants and (self.ranks or self.strategies != GridOptions().strategies):
            raise ValueError("--variants takes the place of --strategies and --ranks. Put those inside each variant.")
        if self.init_adapter and not self.variants:
            raise ValueError("--init-adapter fixes the strategy and the rank. Name what to vary in --variants.")
        if self.budget and (self.ranks or self.equal == "parameters"):
            raise ValueError("--budget already sets each strategy's rank. Leave out --ranks and --equal.")
        if self.min_seeds > self.max_seeds:
            raise ValueError(f"--min-seeds is {self.min_seeds} and --max-seeds is {self.max_seeds}. Raise --max-seeds.")
        if self.resume and self.overwrite:
            raise ValueError("Pass --resume or --overwrite, not both.")
        return self

    def lrs_for(self, optimizer: str, lr: float) -> list[float]:
        """The rates to try for a variant whose own is `lr`. Only AdamW's default needs a search."""
        factors = (1 / 3, 3) if optimizer == "adamw" else ()
        return sorted(set(self.lrs or [lr, *(float(f"{lr * factor:.2g}") for factor in factors)]))

    @property
    def all_seeds(self) -> list[int]:
        return list(dict.fromkeys(self.seeds or range(self.seed, self.seed + self.max_seeds)))
