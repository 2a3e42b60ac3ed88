"""What a preference run can get wrong without failing: labels of one kind, and good replies that fade."""

import math
from statistics import fmean

from lora_ffn.config.train import TrainConfig
from lora_ffn.data.prepare import PreparedData
from lora_ffn.errors import LoraFfnError
from lora_ffn.objectives.pairs import Coefficients
from lora_ffn.runs.log import Step

FEWEST_STEPS = 5
# Much less likely: by this many nats, and by this share of the log-probability, which grows with a reply's length.
FALL_NATS, FALL_SHARE = math.log(10), 0.25
LOPSIDED = 2


def check_labels(config: TrainConfig, data: PreparedData) -> list[str]:
    """Notices on the balance of good and bad replies."""
    good, bad = data.train.good.count(True), data.train.good.count(False)
    if not (good and bad):
        raise LoraFfnError(
            f"Every reply to train on is labelled {'good' if good else 'bad'}, and kto needs both kinds."
            + " For supervised training, name the replies' column with --completion-column." * bool(good)
        )
    if 1 / LOPSIDED <= good / (bad * Coefficients.of(config).bad_weight) <= LOPSIDED:
        return []
    return [f"{good:,} replies are good and {bad:,} bad. To weigh both alike, pass --bad-weight {good / bad:.2g}."]


def fading(has_reference: bool, log: list[Step], config: TrainConfig, finished: bool = False) -> dict[str, str]:
    """Compares the latest steps' chosen replies with the reference, or else with those of the first steps."""
    options = Coefficients.of(config)
    figures = [step.metrics for step in log if "chosen_logprob" in step.metrics]
    window = max(FEWEST_STEPS, 0 if has_reference else len(figures) // 3)
    if len(figures) < window * (1 if has_reference else 2):
        return {}
    now, first = (fmean(one["chosen_logprob"] for one in part) for part in (figures[-window:], figures[:window]))
    before = now - fmean(one["chosen_reward"] for one in figures[-window:]) / options.beta if has_reference else first
    if before - now < max(FALL_NATS, FALL_SHARE * -before):
        return {}
    return {
        "fading": f"By step {len(log)} the chosen replies have become much less likely: their log-probability is "
        f"{now:.1f}, from {before:.1f}. The model may be moving to replies that are on neither side. "
        f"Check its answers, and if they are worse, lower --lr or pass --sft-weight {options.sft_weight + 1:g}."
    }
