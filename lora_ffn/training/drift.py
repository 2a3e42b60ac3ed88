"""How far an adapter has moved the model on text outside its task."""

from typing import Any

import torch

from lora_ffn.adapters.attach import switched
from lora_ffn.engine.patching import patched
from lora_ffn.model.load import context_length
from lora_ffn.model.tokens import vocabulary_of

# Model-written, on subjects that few tasks share.
PASSAGES = (
    "Glaciers form where more snow falls in winter than melts in summer. Over many years the lower layers are pressed "
    "into ice, which creeps downhill under its own weight and grinds the valley into the shape of a trough.",
    "By the time the ferry cleared the harbour, Ines had read the letter twice. She folded it along its old creases, "
    "watched the lighthouse shrink, and wondered what her brother had meant by coming home at last.",
    "The printing press spread through Europe within a few decades. Books that scribes had taken months to copy could "
    "be made by the hundred, and governments soon began to license what was printed.",
    "To repot a fern, water it the day before, loosen the roots with your fingers and set it in fresh compost at the "
    "same depth. Keep it out of direct sun for a week, and do not let the soil dry out.",
    "def longest_word(text):\n    words = text.split()\n    if not words:\n        return None\n"
    "    return max(words, key=len)\n",
    "A violin's four strings are tuned in fifths. The bow, strung with horsehair and rubbed with rosin, grips and "
    "releases a string hundreds of times a second, and the wooden body turns that motion into sound.",
)


@torch.no_grad()
def drift(model: Any, tokenizer: Any) -> float:
    """KL(base ‖ adapted) of the next token in nats, as a mean over the passages' tokens. 0: nothing has changed."""
    size, divergences = vocabulary_of(model).embedding, []
    with patched((module, "training", False) for module in model.modules()):
        rows = [[token for token in tokenizer(passage)["input_ids"] if token < size] for passage in PASSAGES]
        length = min(*map(len, rows), context_length(model.config) or len(rows[0]))
        ids = torch.tensor([row[:length] for row in rows], device=model.device)
        tuned = model(input_ids=ids, use_cache=False).logits
        with switched(model, None):
            base = model(input_ids=ids, use_cache=False).logits
    for before, after in zip(base, tuned, strict=True):
        before, after = before.float().log_softmax(-1), after.float().log_softmax(-1)
        divergences.append((before.exp() * (before - after)).sum(-1))
    return float(torch.cat(divergences).mean())
