"""Direct preference optimisation (Rafailov et al., 2023)."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from lora_ffn.objectives.pairs import Coefficients, Side


def dpo(chosen: Side, rejected: Side, options: Coefficients) -> Tensor:
    """-log σ(β (s_chosen - s_rejected)), where s = log π - log π_ref."""
    return -logsigmoid(options.beta * (chosen.log_ratio - rejected.log_ratio))
