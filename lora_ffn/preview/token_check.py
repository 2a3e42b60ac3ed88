"""Training's check for special tokens that the base never learned, with as few of the weights as can settle it."""

from os.path import expanduser
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from lora_ffn.data.build import quoted
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.files import Checkpoint, weight_files
from lora_ffn.model.load import load_config, load_model
from lora_ffn.model.tokens import learned_special_tokens, twins, untrained_tokens
from lora_ffn.training.job import Job


def check_tokens(job: Job, model: Any = None) -> list[str]:
    """A notice of the tokens whose rows would be trained, or that finding them takes weights that do not load."""
    if model is None and _in_doubt(job):
        try:
            model = load_model(job.config, "cpu")
        except LoraFfnError as error:
            return [f"Not checked: whether the model knows the special tokens in the replies. {error}"]
    if model is not None and (tokens := untrained_tokens(model, job.data.tokenizer, job.sample(), job.plan.tokens)):
        spelt = quoted(job.data.tokenizer.convert_ids_to_tokens(tokens))
        return [f"The model was never trained on {spelt}, so training includes these tokens' rows."]
    return []


def _in_doubt(job: Job) -> bool:
    """A head that is on the disk settles it. Weights are downloaded only for a format that is not the model's own."""
    tokens = learned_special_tokens(job.data.tokenizer, job.sample())
    if not tokens:
        return False

    if heads := _heads(job):
        return any(twins(head, tokens) for head in heads)
    stop = job.chat.stop_ids[0]
    return bool(job.config.chat_template) or (stop in tokens and stop not in _declared_stops(job))


def _heads(job: Job) -> list[Tensor]:
    """The checkpoint's head, mapped from its file. Where it is tied or oddly named, each matrix with as many rows."""
    try:
        checkpoint = Checkpoint(weight_files(job.config.model, job.config.revision))
    except LoraFfnError:  # loading the model would say what is wrong
        return []
    keys = [key for key, shape in checkpoint.shapes.items() if shape[:-1] == (job.vocabulary.head,)]
    return [checkpoint[key] for key in [key for key in keys if key.endswith("lm_head.weight")] or keys]


def _declared_stops(job: Job) -> list[int]:
    config = job.config
    try:
        stops = GenerationConfig.from_pretrained(expanduser(config.model), revision=config.revision).eos_token_id
    except (OSError, ValueError):
        stops = getattr(load_config(config).get_text_config(), "eos_token_id", None)
    return [stops] if isinstance(stops, int) else stops or []
