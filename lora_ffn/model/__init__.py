"""Load a base model, find its feed-forward blocks and tell it from others."""
