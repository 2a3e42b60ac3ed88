"""A row, in any trainer's dialect, to conversations."""
