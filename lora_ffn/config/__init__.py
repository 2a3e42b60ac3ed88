"""Typed options. Every default stands here once; flags, YAML files and `--help` derive from these classes."""
