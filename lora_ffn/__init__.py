"""LoRA fine-tuning of the feed-forward matrices of SwiGLU models.

docs/contributing.md has a map of the packages, and pyproject.toml the order in which they may import each other.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `--help` does not wait for torch.
_EXPORTS = {
    "LoraFfnError": "errors",
    "STRATEGIES": "config.strategies",
    "TrainConfig": "config.train",
    # The commands
    "finetune": "training.finetune",
    "parameter_report": "params.report",
    "preview_data": "preview.report",
    "load": "loading.target",
    "evaluate": "evaluation.evaluate",
    "generate": "generation.generate",
    "serve": "serving.serve",
    "merge": "exports.merge",
    "export": "exports.export",
    "compare": "studies.compare",
    "inspect": "inspection.inspect",
    # For a loop, an objective or an optimizer of your own
    "add_adapters": "adapters.attach",
    "tokenize": "loading.rows",
    "Example": "data.example",
    "open_engine": "engine.select",
    "Batch": "engine.batch",
    "supervised": "objectives.supervised",
    "LoraPair": "optimizers.pairs",
    "lora_pairs": "optimizers.pairs",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
