"""The options that follow from the optimizer, the adapter and the rows. docs/optimizer.md has the evidence."""

import math

from lora_ffn.adapters.plan import AdapterPlan
from lora_ffn.config.train import TrainConfig
from lora_ffn.optimizers.muon import MOST_ADAMW_LR
from lora_ffn.training.schedule import Schedule

ADAMW_LR = 5e-4
MUON_LR = 7e-3  # at rank 16 and a scale of 2, with two matrices a layer
SHORT_RUN = 60  # steps. A longer run has more time to arrive, and does better with less noise.
FEW_EPOCHS = 6  # by then the rows are learned, so further epochs must not take the adapter further
STEPS_PER_HELD_OUT_BATCH = 10  # a forward pass is under half a step, so evaluation stays under 5% of the time
FEWEST_HELD_OUT = 20  # fewer rows choose by luck, and in a list of facts they would stop the others being learned


def with_defaults(config: TrainConfig, plan: AdapterPlan, rows: int, held_out: int) -> TrainConfig:
    if config.optimizer == "adamw":
        return config.replace(lr=config.lr or ADAMW_LR, schedule=config.schedule or "cosine")
    steps = (schedule := Schedule(config, rows)).steps
    lr = MUON_LR * 8 / (plan.scale * plan.rank**0.5) * min(1, SHORT_RUN / steps) ** (1 / 3)
    lr *= min(1, FEW_EPOCHS * schedule.steps_per_epoch / steps)
    if dense := [matrix for matrix in plan.targets if not matrix.experts]:
        # Each matrix moves its own output by the same share, and a layer's changes add in squares.
        lr *= (2 * len({matrix.layer for matrix in dense}) / sum(len(matrix.roles) for matrix in dense)) ** 0.5
    else:  # stacked experts take AdamW
        lr = MOST_ADAMW_LR
    lr /= config.lora_plus  # B's step is already as large as is safe
    # These evaluations are too few for --patience ever to stop a run, so it still needs its own --eval-every.
    if config.eval_every is None and held_out >= FEWEST_HELD_OUT and not config.patience:
        evaluations = int(steps / (STEPS_PER_HELD_OUT_BATCH * max(1, held_out / config.batch_size)))
        config = config.replace(eval_every=math.ceil(steps / (evaluations + 1)))
    return config.replace(lr=config.lr or float(f"{lr:.2g}"), schedule=config.schedule or "linear")
