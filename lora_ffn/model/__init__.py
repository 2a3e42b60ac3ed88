"""Find a model's feed-forward blocks, load it and attach adapters."""
