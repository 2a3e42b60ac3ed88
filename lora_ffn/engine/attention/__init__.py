"""Attention over a prefix tree: `dispatch` chooses among the kernels, which have a file each."""
