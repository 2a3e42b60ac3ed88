"""Parameter counts in closed form. A rank-r adapter on a d_out × d_in matrix trains r · (d_in + d_out) numbers."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from lora_ffn.config.model import AdapterOptions
from lora_ffn.config.strategies import STRATEGIES, SYMBOLS, Strategy
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.matrices import Matrix, Size


def select(matrices: Sequence[Matrix], strategy: Strategy, *, attention: bool = False) -> list[Matrix]:
    """The matrices that a strategy adapts."""
    roles = STRATEGIES[strategy] + (("attention",) if attention else ())
    present = {role for matrix in matrices for role in matrix.roles}
    if "up" in present and "gate" not in present:
        if strategy == "gate_up":
            raise LoraFfnError(
                "gate_up cannot apply: this model's FFN is the classic down(act(up(x))), which has no gate. "
                "Use --strategy full for both of its matrices, or --strategy minimal for the first."
            )
        # What feeds the activation in a classic block is up.
        roles = tuple("up" if role == "gate" else role for role in roles)
    return [matrix.only(roles) for matrix in matrices if set(matrix.roles) & set(roles)]


def choose(matrices: Sequence[Matrix], options: AdapterOptions) -> list[Matrix]:
    """The matrices that the options adapt. Refuses what PEFT cannot store."""
    if (layers := options.layer_range()) is not None:
        last = max(matrix.layer for matrix in matrices)
        if layers[-1] > last:
            raise LoraFfnError(f"--layers {options.layers} is out of range: this model has layers 0-{last}.")
        matrices = [matrix for matrix in matrices if matrix.layer in layers]
    chosen = select(matrices, options.strategy, attention=options.attention)
    if not chosen:
        raise LoraFfnError(
            f"The chosen layers hold no matrix that {options.strategy} adapts. Change --strategy or --layers."
        )
    if options.dora and any(matrix.experts for matrix in chosen):
        raise LoraFfnError("PEFT cannot store DoRA on stacked experts. Omit --dora, or use --strategy attention.")
    if options.dora and any(matrix.masked for matrix in chosen):
        raise LoraFfnError(
            f"{options.strategy} adapts half of this model's fused gate and up matrix, and DoRA would rescale the "
            "other half too. Omit --dora, or use --strategy gate_up."
        )
    return chosen


def labels(matrices: Sequence[Matrix]) -> list[str]:
    """The kinds of matrix, for people: "gate W₁ (gate_proj)", "attention (q_proj, v_proj)"."""
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for m in sorted(matrices, key=lambda m: m.roles == ("attention",)):
        role = " and ".join(f"{role} {SYMBOLS.get(role, '')}".strip() for role in m.roles)
        where = f" in {m.experts} experts" if m.experts else ""
        names[role][("half of " if m.masked else "") + m.path.rpartition(".")[2] + where] = None
    return [f"{role} ({', '.join(held)})" for role, held in names.items()]


def trainable_count(matrices: Sequence[Matrix], rank: int, *, dora: bool = False) -> int:
    """The parameters that training moves. DoRA adds a magnitude for each row."""
    return sum(m.copies * (rank * (m.d_in.value + m.rows) + dora * m.rows) for m in matrices)


def stored_count(matrices: Sequence[Matrix], rank: int, *, dora: bool = False) -> int:
    """The parameters in the adapter file: the trainable ones, and the zeros of masked halves."""
    zeros = sum(m.copies * rank * (m.stored_rows - m.rows) for m in matrices)
    return trainable_count(matrices, rank, dora=dora) + zeros


def rank_within(matrices: Sequence[Matrix], budget: int, *, dora: bool = False) -> int:
    """The largest rank that trains at most `budget` parameters, or 0 if none does."""
    return max(0, (budget - trainable_count(matrices, 0, dora=dora)) // trainable_count(matrices, 1))


def formula(matrices: Sequence[Matrix], rank: int | None = None, *, dora: bool = False) -> str:
    """`trainable_count` as text: "L · 2 · r · (d_model + d_ff)", or with a rank "30 · 2 · 16 · (576 + 1536)"."""

    def show(symbol: str, value: int | None) -> str:
        return symbol if rank is None else str(value)

    def times(count: int, text: str) -> str:
        return text if count == 1 else f"{count} · {text}"

    # Keyed by sizes, so that matrices whose widths differ between layers stay apart under the same symbols.
    layers_of: dict[tuple[tuple[Size, ...], str], Counter[int]] = defaultdict(Counter)
    for m in matrices:
        d_in, rows = show(m.d_in.symbol, m.d_in.value), times(len(m.roles), show(m.d_out.symbol, m.d_out.value))
        sides = f"{rows} + {d_in}" if m.d_out.symbol == "d_model" else f"{d_in} + {rows}"
        each = f"{show('E', m.experts)} · " if m.experts else ""
        sizes = tuple(sorted((m.d_in, m.d_out), key=lambda size: size.symbol))
        layers_of[sizes, f"{each}{show('r', rank)} · ({sides})"][m.layer] += 1
        if dora:
            layers_of[(m.d_out,), each + rows][m.layer] += 1

    terms_of: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for (_, term), per_layer in layers_of.items():
        for count in sorted(set(per_layer.values())):
            terms_of[tuple(layer for layer, n in per_layer.items() if n == count)].append(times(count, term))

    groups = []
    for number, (layers, terms) in enumerate(terms_of.items(), 1):
        depth = show("L" if len(terms_of) == 1 else f"L{number}", len(layers))
        groups.append(f"{depth} · {terms[0]}" if len(terms) == 1 else f"{depth} · ({' + '.join(terms)})")
    return " + ".join(groups)
