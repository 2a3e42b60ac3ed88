"""Options for using a run: evaluation, generation, merging and export."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lora_ffn.config.base import Options
from lora_ffn.config.data import FormatOptions, SourceOptions
from lora_ffn.config.engine import EngineOptions
from lora_ffn.config.model import LoadOptions
from lora_ffn.config.objective import RewardOptions

METRICS = ("loss", "exact_match", "field_accuracy", "label_accuracy", "bleu", "chrf", "reward_accuracy")
# llama.cpp's types that need no importance matrix, from the largest to the smallest.
GgufType = Literal[
    "f32", "bf16", "f16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q4_0", "iq4_xs", "q3_k_m", "q2_k"
]
ENDPOINT_KEY_VARIABLE = "LORA_FFN_ENDPOINT_KEY"
LLAMA_CPP_VARIABLE = "LLAMA_CPP_SOURCE"


class BaseOptions(Options):
    model: str | None = None
    """The run's base model, if it is no longer where it was in training."""
    revision: str | None = None
    """Branch, tag or commit of a hub model. By default the one that the run was trained on."""


class TargetOptions(LoadOptions, BaseOptions, FormatOptions):
    """What to load. Format options that are not given are the run's own."""

    target: str | None = None
    """A run folder, or a model's hub name or folder."""


class SamplingOptions(Options):
    """How the next token is chosen. The model's own generation config is never consulted."""

    temperature: NonNegativeFloat = 0.0
    """0 always takes the likeliest token; higher values sample more freely."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample among the likeliest tokens that together have this probability."""
    top_k: PositiveInt | None = None
    """Sample among this many of the likeliest tokens."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Never sample a token less likely than this share of the likeliest."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, tokens that have already occurred become less likely."""
    seed: NonNegativeInt | None = None
    """Makes sampling repeatable."""


class ChatConfig(SamplingOptions, TargetOptions):
    max_new_tokens: PositiveInt = 512
    """The longest reply."""


class GenerateConfig(ChatConfig, SourceOptions):
    prompt: list[str] = Field(default=[])
    """One or more prompts to answer, in place of --data."""
    raw: bool = False
    """Continue the prompt as plain text, with no chat template. For runs trained on plain text."""
    batch_size: PositiveInt | None = None
    """The most rows generated at once. By default what fits in memory."""
    output: str | None = None
    """Write the prompts and replies to this .jsonl or .csv file."""
    overwrite: bool = False
    """Replace the --output file if it exists."""


class ScoreOptions(Options):
    limit: PositiveInt | None = None
    """Score this many rows, drawn at random."""
    seed: NonNegativeInt = 0
    """Seeds the rows that --limit draws."""
    extract: str | None = None
    r"""A regular expression that finds the answer for exact match; its last match counts: '#### (\S+)'."""
    max_new_tokens: PositiveInt | None = None
    """The longest reply. By default half as long again as the longest reference, and with --reward the run's own."""
    batch_size: PositiveInt | None = None
    """The most rows generated at once. By default what fits in memory."""


class EvalConfig(EngineOptions, RewardOptions, ScoreOptions, SourceOptions, TargetOptions):
    others: list[str] = Field(default=[])
    """More runs or models, each compared with the first on the same rows."""
    endpoint: str | None = None
    """The base URL of an OpenAI-compatible server to score, alone or beside the runs. Key: $LORA_FFN_ENDPOINT_KEY."""
    endpoint_model: str | None = None
    """The model to ask there. By default the only one that it lists."""
    metrics: list[str] | None = None
    """loss, exact_match, field_accuracy, label_accuracy, bleu, chrf, reward_accuracy or FILE.py:FUNCTION. By default
    the loss, with the fields of JSON answers or the accuracy of labels."""
    worst: NonNegativeInt = 3
    """How many of the worst rows to show."""
    reference: str | None = None
    """The adapter that a preference run started from, if it is no longer where it was in training."""
    base: bool = True
    """Score the base model too, beside a run."""
    predictions: str | None = None
    """Write each reply, with its loss and scores, to this .jsonl or .csv file."""
    overwrite: bool = False
    """Replace the --predictions file if it exists."""


class MergeConfig(BaseOptions):
    target: str
    """The run folder, or any PEFT LoRA folder."""
    output: str
    """A new or empty folder for the merged model."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """Precision of the merged weights. auto: as in training, or float32 if that would blur the update."""
    trust_remote_code: bool = False
    """Run Python code that ships with the checkpoint."""


class ExportConfig(BaseOptions):
    target: str
    """The run folder, or any PEFT LoRA folder."""
    gguf: str | None = None
    """Write this new GGUF file: the adapter alone, for llama.cpp's --lora, or with --quantize the whole model."""
    quantize: GgufType | None = None
    """Merge, and store the weights in this type of llama.cpp's. Also writes a Modelfile for Ollama."""
    llama_cpp: str | None = None
    """A clone of llama.cpp, for its converter. By default $LLAMA_CPP_SOURCE, or the converter on PATH."""
    output: str | None = None
    """Write the adapter to this new or empty folder, ready for `hf upload`."""
