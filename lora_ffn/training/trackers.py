"""TensorBoard, Weights & Biases and MLflow. A run that the caller has open is joined, and left open."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate import PartialState, tracking

from lora_ffn.errors import LoraFfnError
from lora_ffn.runs.log import Step
from lora_ffn.runs.record import RunRecord
from lora_ffn.training.folder import TENSORBOARD
from lora_ffn.training.stopping import Interrupted

PROJECT = "lora_ffn"
_PRIVATE = ("system", "prompt_template")  # users' own text, which need not reach a hosted service

Log = Callable[[dict[str, float], int], object]


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise LoraFfnError(f"--report-to {name} needs that package. Install it with: pip install {name}")


@contextmanager
def tracked(names: Sequence[str], folder: Path, record: RunRecord, first_step: int) -> Iterator[Callable[[Step], None]]:
    """Yield a function that sends a step's figures to the named trackers."""
    settings = {
        name: value if isinstance(value, int | float) else str(value)
        for name, value in record.settings.items()
        if value is not None and name not in _PRIVATE
    }
    trackers = {
        "tensorboard": _tensorboard(folder, settings, first_step),
        "wandb": _wandb(folder, settings),
        "mlflow": _mlflow(folder, settings),
    }
    if names:
        PartialState()  # accelerate's trackers need it to have been set up
    with ExitStack() as stack:
        logs = [stack.enter_context(trackers[name]) for name in dict.fromkeys(names)]

        def send(step: Step) -> None:
            for log in logs:
                log({name: value for name, value in step.figures().items() if name != "step"}, step.step)

        yield send


@contextmanager
def _tensorboard(folder: Path, settings: dict[str, Any], first_step: int) -> Iterator[Log]:
    # purge_step hides the steps that a killed run logged after its last checkpoint.
    tracker = tracking.TensorBoardTracker(TENSORBOARD, folder, purge_step=first_step)
    tracker.start()
    try:
        tracker.store_init_configuration(settings)
        yield tracker.log
    finally:
        tracker.finish()


@contextmanager
def _wandb(folder: Path, settings: dict[str, Any]) -> Iterator[Log]:
    import wandb

    callers = wandb.run
    run = callers or wandb.init(project=PROJECT, name=folder.name, dir=str(folder))
    exit_code = 1
    try:
        run.config.update(settings, allow_val_change=True)
        # W&B drops whatever is logged at a step that the run has passed, so the caller's run keeps its own count.
        yield lambda figures, step: run.log(figures | {"step": step}) if callers else run.log(figures, step=step)
        exit_code = 0
    finally:
        if not callers:
            run.finish(exit_code=exit_code)


@contextmanager
def _mlflow(folder: Path, settings: dict[str, Any]) -> Iterator[Log]:
    import mlflow

    tracker = tracking.MLflowTracker(PROJECT, run_name=folder.name)
    callers = None if tracker.nested_run else mlflow.active_run()  # MLFLOW_NESTED_RUN asks for a run inside theirs
    if not callers:
        tracker.start()
    status = "FAILED"
    try:
        taken = mlflow.get_run(callers.info.run_id).data.params if callers else {}  # MLflow lets none of them change
        tracker.store_init_configuration({name: value for name, value in settings.items() if name not in taken})
        yield tracker.log
        status = "FINISHED"
    except (Interrupted, KeyboardInterrupt):
        status = "KILLED"
        raise
    finally:
        if not callers:
            mlflow.end_run(status=status)
