"""Identity preference optimisation (Azar et al., 2023), with TRL's division by length."""

from torch import Tensor

from lora_ffn.objectives.pairs import Coefficients, Side


def ipo(chosen: Side, rejected: Side, options: Coefficients) -> Tensor:
    """(s_chosen - s_rejected - 1 / 2β)², where s = (log π - log π_ref) / length."""
    gap = chosen.log_ratio / chosen.length - rejected.log_ratio / rejected.length
    return (gap - 1 / (2 * options.beta)).square()
