"""What each option meant to the oldest runs, so that they resume and load as they were trained.

A new option gets an entry with the value that describes the runs made before it, which need not be its default.
No entry ever changes. Nor may the meaning of a value: a new rule behind a default needs a new value.
"""

from typing import Any

from lora_ffn.config.base import Options

OLDEST: dict[str, Any] = {
    **{"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "revision": None, "dtype": "auto", "quantize": None},
    **{"strategy": "gate_up", "rank": 16, "alpha": 32, "budget": None, "attention": False, "layers": None},
    **{"dropout": 0.0, "rslora": False, "dora": False, "init_adapter": None},
    **{"data": [], "data_config": None, "split": None, "encoding": "utf-8", "skip_invalid": False},
    **{"prompt_column": None, "completion_column": None, "text_column": None, "prompt_template": None},
    **{"system": None, "system_file": None, "chat_template": None, "chat_template_kwargs": None},
    **{"template_date": None, "drop_reasoning": False, "learn": "replies", "max_length": None},
    **{"eval_data": [], "eval_split": None, "eval_fraction": 0.1, "max_eval_rows": 256, "seed": 0, "split_seed": None},
    **{"lr": 5e-4, "lora_plus": 1.0, "schedule": "cosine", "warmup_steps": None, "epochs": None, "max_steps": None},
    **{"batch_size": 16, "shuffle": True, "weight_decay": 0.0, "max_grad_norm": 1.0},
    **{"eval_every": None, "patience": None, "keep": "best"},
    **{"engine": "auto", "micro_batch_tokens": None, "activation_checkpointing": "auto"},
    **{"data_revision": None},
    **{"checkpoint_above": None, "int8_backward": "off", "compile": "off", "cuda_graphs": "auto"},
    **{"own_objective": None, "make_optimizer": None, "optimizer": "adamw"},
    **{"objective": "sft", "beta": None, "sft_weight": None, "simpo_gamma": None, "bad_weight": None},
    **{"chosen_column": None, "rejected_column": None, "label_column": None},
    **{"reward": None, "reward_weights": None, "generations": None, "temperature": None, "grpo_loss": None},
    **{"train_tokens": [], "data_weights": []},
    # Studies alone have these.
    **{"strategies": ["full", "gate_up", "minimal"], "ranks": [], "equal": "rank", "variants": {}, "lrs": []},
    **{"seeds": [], "metrics": ["loss"], "choose_rows": None, "score_rows": 512, "extract": None},
    **{"max_new_tokens": None, "margin": 0.05, "confidence": 0.95, "lower_is_better": False},
    **{"min_seeds": 3, "max_seeds": 3},
}


def in_effect(kind: type[Options], stored: dict[str, Any]) -> dict[str, Any]:
    """The value that each option of `kind` had for a run that stored these."""
    return {name: stored.get(name, OLDEST.get(name, default)) for name, default in kind().model_dump().items()}


def with_old_defaults[T: Options](config: T, stored: dict[str, Any]) -> T:
    """`config`, in which an option that the user left out and whose default has changed has its stored value."""
    then = in_effect(type(config), stored)
    unnamed = config.model_dump(exclude=config.model_fields_set)
    return config.replace(**{name: then[name] for name, value in unnamed.items() if value != OLDEST.get(name, value)})
