"""LoRA fine-tuning of the feed-forward matrices of SwiGLU models.

A package imports only from those above it:

    config, strategies, formulas, runs, errors    options, names and the run record; no torch
    storage, integrity    atomic writes and locks; damaged files are named
    data          files -> conversations -> token ids and labels -> prefix trees
    model         find the FFN, load a checkpoint, attach adapters
    inputs, cards    no output replaces an input; the model card
    engine        examples -> summed loss and gradients, plain and fast; memory estimates
    inference     generate, score, merge, export
    training      the loop, checkpoints, the log
    experiments   compare strategies, activation statistics
    reports       parameter tables, data previews, plots, HTML
    studies       compare and inspect: an experiment, then its reports
    cli           argument parsing and printing
"""

from importlib import import_module
from typing import Any

# Imported on first use, so that `--help` does not wait for torch.
_EXPORTS = {
    "LoraFfnError": "errors",
    "STRATEGIES": "strategies",
    "TrainConfig": "config.train",
    "preview_data": "reports.preview",
    "parameter_report": "reports.parameters",
    "add_adapters": "model.adapters",
    "finetune": "training.finetune",
    "load": "inference.load",
    "evaluate": "inference.evaluate",
    "generate": "inference.generate",
    "merge": "inference.merge",
    "export": "inference.export",
    "compare": "studies",
    "inspect": "studies",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
