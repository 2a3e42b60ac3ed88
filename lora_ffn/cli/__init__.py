"""The `lora-ffn` command."""
