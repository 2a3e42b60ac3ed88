"""Update rules, one a file.

Each is a function of the adapter's pairs and the options that gives a `torch.optim.Optimizer`. Before each step,
training sets a parameter group's "lr" to the schedule's, times the group's "lr_multiple" if it has one. If the
optimizer has a `calibrate(engine, examples)` method, training calls it before the first step.
"""

from collections.abc import Callable

from torch.optim import Optimizer

from lora_ffn.config.train import OptimizerOptions
from lora_ffn.optimizers.adamw import adamw
from lora_ffn.optimizers.muon import Muon
from lora_ffn.optimizers.pairs import LoraPair

MakeOptimizer = Callable[[dict[str, LoraPair], OptimizerOptions], Optimizer]
OPTIMIZERS: dict[str, MakeOptimizer] = {"muon": Muon, "adamw": adamw}
