"""Odds ratio preference optimisation (Hong et al., 2024), which has no reference."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from lora_ffn.objectives.pairs import Coefficients, Side


def orpo(chosen: Side, rejected: Side, options: Coefficients) -> Tensor:
    """-β log σ(log odds_chosen - log odds_rejected). Its other half is the supervised term."""
    return -options.beta * logsigmoid(_log_odds(chosen) - _log_odds(rejected))


def _log_odds(side: Side) -> Tensor:
    """log (p / (1 - p)), where p = exp(log π / length). A reply that is certain would have infinite odds."""
    mean = side.mean_logprob.clamp(max=-1e-6)
    return mean - (-mean.expm1()).log()
