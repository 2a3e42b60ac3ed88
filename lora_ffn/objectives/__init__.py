"""What training minimises, one loss a file. table.py lists the built-in objectives.

An objective turns a step's rows into a `Batch`. It sees the whole step, on every process, so it can normalise over it.
"""

from collections.abc import Callable, Sequence

from lora_ffn.engine.batch import Batch, Group, Policy

Objective = Callable[[Sequence[Group], Policy], Batch]
"""A user's own. A built-in one gets more than a policy: see context.py."""
