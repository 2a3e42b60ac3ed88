"""What training minimises, one loss a file.

An objective turns a step's rows into a `Batch`. It sees the whole step, on every process, so it can normalise over it.
"""

from collections.abc import Callable, Sequence

from lora_ffn.engine.batch import Batch, Group, Policy

Objective = Callable[[Sequence[Group], Policy], Batch]
