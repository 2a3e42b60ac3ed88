"""Simple preference optimisation (Meng et al., 2024), which has no reference."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from lora_ffn.objectives.pairs import Coefficients, Side


def simpo(chosen: Side, rejected: Side, options: Coefficients) -> Tensor:
    """-log σ(β (m_chosen - m_rejected) - γ), where m = log π / length."""
    return -logsigmoid(options.beta * (chosen.mean_logprob - rejected.mean_logprob) - options.simpo_gamma)
