"""What each strategy costs on a model, from its config or from bare dimensions. The latter need no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from lora_ffn.adapters import formulas
from lora_ffn.config.model import AdapterOptions
from lora_ffn.config.params import ParamsConfig
from lora_ffn.config.strategies import STRATEGIES, Role, Strategy
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.matrices import Matrix, Size

FLOAT32 = 4


@dataclass(frozen=True)
class StrategyCost:
    """One strategy at one rank."""

    strategy: Strategy
    rank: int
    matrices: list[str]
    formula: str
    formula_with_numbers: str
    per_layer: int
    """The mean over the adapted layers."""
    trainable: int
    stored: int
    """More than `trainable` where half of a fused matrix is masked."""
    share: float | None
    """Of the base model's parameters."""
    file_bytes: int
    optimizer_bytes: int
    """AdamW's two moments."""
    budget: int
    rank_for_budget: int
    """The largest rank that trains at most `budget` parameters."""
    peak_bytes: int | None
    peak_bytes_checkpointed: int | None


@dataclass(frozen=True)
class FfnSize:
    """The FFNs' weights, and what one block of this width holds in each design."""

    d_model: int
    d_ff: int
    parameters: int
    share: float | None
    classic: int
    gated: int
    two_thirds_width: int
    gated_two_thirds: int


@dataclass(frozen=True)
class ParameterReport:
    model: str | None
    total_parameters: int | None
    """None for bare dimensions without a vocabulary."""
    layers: int
    activation: str | None
    ffn: FfnSize
    memory_setting: str | None
    """What the peaks are estimated for. Bare dimensions get no estimate."""
    rows: list[StrategyCost]
    unavailable: dict[Strategy, str]
    """Why a strategy cannot apply."""

    @property
    def strategies(self) -> dict[Strategy, StrategyCost]:
        """The rows of the first rank."""
        return {row.strategy: row for row in self.rows if row.rank == self.rows[0].rank}


@dataclass(frozen=True)
class _Subject:
    matrices: list[Matrix]
    total: int | None
    name: str | None = None
    activation: str | None = None
    memory_setting: str | None = None
    peak: Callable[[list[Matrix], int, bool], int | None] = lambda targets, stored, checkpointing: None
    check: Callable[[list[Matrix]], None] = lambda targets: None
    """Refuses the targets that training would."""


def parameter_report(config: ParamsConfig | None = None, *, model: Any = None, **options: Any) -> ParameterReport:
    """Count every strategy on `model` (a hub name, a folder or a loaded model), or on `d_model` and `d_ff`.

    `options` are the fields of `ParamsConfig`. No weights are read.
    """
    loaded = model if hasattr(model, "config") else None
    if model is not None and loaded is None:
        options["model"] = model
    config = (config or ParamsConfig()).replace(**options)
    reach = AdapterOptions(attention=config.attention, layers=config.layers, dora=config.dora)
    subject = _from_dimensions(config) if config.d_model else _from_model(config, loaded)

    targets: dict[Strategy, list[Matrix]] = {}
    unavailable: dict[Strategy, str] = {}
    for strategy, roles in STRATEGIES.items():
        try:
            if config.d_model and not config.heads and (config.attention or "attention" in roles):
                raise LoraFfnError("Pass --heads to count the attention projections.")
            chosen = formulas.choose(subject.matrices, reach.replace(strategy=strategy))
            subject.check(chosen)
            targets[strategy] = chosen
        except LoraFfnError as error:
            unavailable[strategy] = str(error)
    if not targets:
        raise LoraFfnError(unavailable["full"])

    reference = targets.get(reach.strategy) or next(iter(targets.values()))
    rows = []
    for rank in dict.fromkeys(config.rank):
        budget = config.budget or formulas.trainable_count(reference, rank, dora=config.dora)
        rows += [_cost(subject, strategy, chosen, rank, budget, config.dora) for strategy, chosen in targets.items()]
    return ParameterReport(
        model=subject.name,
        total_parameters=subject.total,
        layers=len({matrix.layer for matrix in subject.matrices}),
        activation=subject.activation,
        ffn=_ffn_size(subject),
        memory_setting=subject.memory_setting,
        rows=rows,
        unavailable=unavailable,
    )


def _cost(
    subject: _Subject, strategy: Strategy, targets: list[Matrix], rank: int, budget: int, dora: bool
) -> StrategyCost:
    trainable = formulas.trainable_count(targets, rank, dora=dora)
    stored = formulas.stored_count(targets, rank, dora=dora)
    return StrategyCost(
        strategy=strategy,
        rank=rank,
        matrices=formulas.labels(targets),
        formula=formulas.formula(targets, dora=dora),
        formula_with_numbers=formulas.formula(targets, rank, dora=dora),
        per_layer=round(trainable / len({matrix.layer for matrix in targets})),
        trainable=trainable,
        stored=stored,
        share=trainable / subject.total if subject.total else None,
        file_bytes=FLOAT32 * stored,
        optimizer_bytes=2 * FLOAT32 * stored,
        budget=budget,
        rank_for_budget=formulas.rank_within(targets, budget, dora=dora),
        peak_bytes=subject.peak(targets, stored, False),
        peak_bytes_checkpointed=subject.peak(targets, stored, True),
    )


def _weights(matrices: list[Matrix]) -> int:
    return sum(matrix.copies * matrix.d_in.value * matrix.rows for matrix in matrices)


def _ffn_size(subject: _Subject) -> FfnSize:
    ffn = [matrix for matrix in subject.matrices if matrix.roles != ("attention",)]
    down = next(matrix for matrix in reversed(ffn) if matrix.roles == ("down",))
    d_model, d_ff = down.d_out.value, down.d_in.value
    narrow = round(2 * d_ff / 3)
    return FfnSize(
        d_model=d_model,
        d_ff=d_ff,
        parameters=_weights(ffn),
        share=_weights(ffn) / subject.total if subject.total else None,
        classic=2 * d_model * d_ff,
        gated=3 * d_model * d_ff,
        two_thirds_width=narrow,
        gated_two_thirds=3 * d_model * narrow,
    )


def _from_dimensions(config: ParamsConfig) -> _Subject:
    assert config.d_model and config.d_ff
    d_model, d_ff = Size("d_model", config.d_model), Size("d_ff", config.d_ff)
    shapes: dict[str, tuple[Role, Size, Size]] = {
        "gate_proj": ("gate", d_model, d_ff),
        "up_proj": ("up", d_model, d_ff),
        "down_proj": ("down", d_ff, d_model),
    }
    if config.heads:
        d_kv = Size("d_kv", config.d_model // config.heads * config.kv_heads) if config.kv_heads else d_model
        outputs = {"q_proj": d_model, "k_proj": d_kv, "v_proj": d_kv, "o_proj": d_model}
        shapes |= {name: ("attention", d_model, d_out) for name, d_out in outputs.items()}
    matrices = [
        Matrix(layer, name, (role,), d_in, d_out)
        for layer in range(config.num_layers)
        for name, (role, d_in, d_out) in shapes.items()
    ]
    if not config.vocab_size:
        return _Subject(matrices, None)
    norms, embeddings = 2 * config.num_layers + 1, config.vocab_size * (1 if config.tied else 2)
    return _Subject(matrices, _weights(matrices) + (norms + embeddings) * config.d_model)


def _from_model(config: ParamsConfig, model: Any) -> _Subject:
    import torch

    from lora_ffn.adapters import plan
    from lora_ffn.engine.memory import Adapters, estimate_memory
    from lora_ffn.model import hardware, layout, load

    device = hardware.default_device() if config.device == "auto" else torch.device(config.device)
    if config.dtype == "auto" and model is not None:
        dtype = model.dtype
    elif config.dtype == "auto" and device.type == "cuda" and not torch.cuda.is_available():
        dtype = torch.bfloat16  # planning for a GPU elsewhere; float16 would take the same room
    else:
        dtype = load.resolve_dtype(config.dtype, device)
    model = load.empty_model(config) if model is None else load.empty_like(model)
    quantized = load.quantization(config, model.config)
    found = layout.find_layout(model)
    tokens = min(config.max_length, load.context_length(model.config) or config.max_length)

    def peak(targets: list[Matrix], stored: int, checkpointing: bool) -> int:
        settings: dict[str, Any] = {"quantized": quantized, "checkpointing": checkpointing, "device": device}
        return estimate_memory(model, Adapters(targets, stored, config.dora), tokens, dtype, **settings).total

    packed = f" with {8 if quantized == 'int8' else 4}-bit weights" if quantized else ""
    precision = str(dtype).removeprefix("torch.") + packed
    setting = f"one row of {tokens:,} tokens in {precision} on {device.type}"
    name = model.name_or_path or type(model).__name__
    check = partial(plan.check_halves, found)
    return _Subject(found.matrices, layout.count_parameters(model), name, found.activation, setting, peak, check)
