"""TensorBoard, Weights & Biases and MLflow, through accelerate's trackers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate import PartialState, tracking

from lora_ffn.errors import LoraFfnError
from lora_ffn.runs import RunRecord
from lora_ffn.training.folder import TENSORBOARD
from lora_ffn.training.log import Step

PROJECT = "lora_ffn"
_PRIVATE = ("system", "prompt_template")  # users' own text, which need not reach a hosted service


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise LoraFfnError(f"--report-to {name} needs that package. Install it with: pip install {name}")


@contextmanager
def tracked(names: Sequence[str], folder: Path, record: RunRecord, first_step: int) -> Iterator[Callable[[Step], None]]:
    """Yield a function that sends a step's figures to the named trackers."""
    makers: dict[str, Callable[[], Any]] = {
        # purge_step hides the steps that a killed run logged after its last checkpoint.
        "tensorboard": lambda: tracking.TensorBoardTracker(TENSORBOARD, folder, purge_step=first_step),
        "wandb": lambda: tracking.WandBTracker(PROJECT, name=folder.name, dir=str(folder)),
        "mlflow": lambda: tracking.MLflowTracker(PROJECT, run_name=folder.name),
    }
    trackers = [makers[name]() for name in dict.fromkeys(names)]
    settings = {
        name: value if isinstance(value, int | float) else str(value)
        for name, value in record.settings.items()
        if value is not None and name not in _PRIVATE
    }

    def send(step: Step) -> None:
        for tracker in trackers:
            tracker.log({name: value for name, value in step.figures().items() if name != "step"}, step=step.step)

    with ExitStack() as stack:
        for tracker in trackers:
            PartialState()  # the trackers log through accelerate, which must have been set up
            tracker.start()
            stack.callback(tracker.finish)
            tracker.store_init_configuration(settings)
        yield send
