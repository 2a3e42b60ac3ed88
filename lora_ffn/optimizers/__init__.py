"""Update rules, one a file.

Each is a function of the adapter's pairs and the options that gives a `torch.optim.Optimizer`. Before each step,
training sets a parameter group's "lr" to the schedule's, times the group's "lr_multiple" if it has one.
"""

from collections.abc import Callable

from torch.optim import Optimizer

from lora_ffn.config.train import OptimizerOptions
from lora_ffn.optimizers.pairs import LoraPair

MakeOptimizer = Callable[[dict[str, LoraPair], OptimizerOptions], Optimizer]
