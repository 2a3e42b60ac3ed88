"""What transformers, PEFT, TRL, Axolotl and LLaMA-Factory call our options."""

from collections.abc import Container

_THEIRS = {
    "model": "model_name_or_path model_name base_model",
    "dtype": "bf16 fp16 torch_dtype",
    "quantize": "load_in_4bit load_in_8bit quantization_config quantization_bit",
    "strategy": "target_modules lora_target_modules lora_target",
    "rank": "r lora_r lora_rank",
    "alpha": "lora_alpha",
    "dropout": "lora_dropout",
    "rslora": "use_rslora",
    "dora": "use_dora",
    "layers": "layers_to_transform",
    "init_adapter": "adapter_name_or_path lora_model_dir",
    "train_tokens": "trainable_token_indices modules_to_save",
    "data": "train_dataset dataset dataset_name datasets train_file",
    "data_weights": "interleave_probs",
    "eval_data": "eval_dataset validation_file",
    "eval_fraction": "val_set_size val_size test_size",
    "text_column": "dataset_text_field",
    "learn": "assistant_only_loss completion_only_loss train_on_inputs train_on_prompt",
    "max_length": "max_seq_length sequence_len cutoff_len",
    "chat_template": "chat_template_path",
    "objective": "loss_type",
    "reward": "reward_funcs",
    "generations": "num_generations",
    "max_new_tokens": "max_completion_length max_tokens",
    "optimizer": "optim",
    "lr": "learning_rate",
    "lora_plus": "loraplus_lr_ratio",
    "schedule": "lr_scheduler_type lr_scheduler",
    "warmup_steps": "warmup_ratio",
    "epochs": "num_train_epochs num_epochs",
    "batch_size": "per_device_train_batch_size gradient_accumulation_steps micro_batch_size",
    "eval_every": "eval_steps eval_strategy",
    "patience": "early_stopping_patience",
    "keep": "load_best_model_at_end",
    "output": "output_dir",
    "overwrite": "overwrite_output_dir",
    "resume": "resume_from_checkpoint",
    "save_every": "save_steps",
    "keep_checkpoints": "save_total_limit",
    "activation_checkpointing": "gradient_checkpointing",
}
_OURS = {theirs: ours for ours, names in _THEIRS.items() for theirs in names.split()}
_DIFFERENCES = {
    "batch_size": " It counts the rows of a whole step, over all processes. Micro-batching is automatic.",
    "lr": " The default suits the default optimizer, Muon. With a rate chosen for AdamW, set the optimizer to adamw.",
    "warmup_steps": " It counts steps.",
}


def our_option(name: str, options: Container[str]) -> tuple[str, str] | None:
    """The one of `options` that another trainer calls `name`, and any sentence on how it differs."""
    ours = _OURS.get(name.replace("-", "_"), "")
    return (ours, _DIFFERENCES.get(ours, "")) if ours in options else None
