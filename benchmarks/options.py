"""The training benchmark's options, and the workload that its processes share."""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from lora_ffn.config.base import Options
from lora_ffn.config.data import FormatOptions, SourceOptions
from lora_ffn.config.model import AdapterOptions, Dtype, ModelOptions
from lora_ffn.config.strategies import Strategy

Peer = Literal["peft-loop", "peft-liger", "trl-tuned", "trl-default"]


class Rows(FormatOptions, SourceOptions):
    shuffle: bool = True
    """Draw the rows of --data at random instead of from the top."""
    shared_tokens: NonNegativeInt = 0
    """Without --data the rows are random words. This is the length of their common system prompt."""
    prompt_tokens: NonNegativeInt = 90
    """The mean length of a synthetic prompt. 0 makes plain text of exactly --reply-tokens."""
    reply_tokens: PositiveInt = 120
    """The mean length of a synthetic reply."""
    turns: PositiveInt = 1
    """Prompts and replies in a synthetic chat."""


class Peers(Options):
    peers: list[Peer] = ["peft-loop", "trl-tuned", "trl-default"]
    """What to time beside lora_ffn. TRL comes with the benchmark extra. peft-liger needs a GPU and liger-kernel."""
    peer_attention: Literal["eager", "sdpa", "varlen"] = "sdpa"
    """The tuned peers' attention. On a CPU eager can win on short rows. varlen is flash attention, for the loops."""
    pack_tokens: PositiveInt | None = None
    """Tokens in one pass of peft-loop. By default 320 on a CPU and 4,096 on a GPU."""
    trl_micro_batch: PositiveInt | None = None
    """Rows in one pass of trl-tuned. By default 1 on a CPU and the whole step on a GPU."""


class Benchmark(Peers, Rows):
    """Time lora_ffn beside an expert's PEFT loop and TRL, on the same rows from the same adapter."""

    model: str = ModelOptions().model
    """The checkpoint. With --shape it lends only its tokenizer, and only for --data."""
    shape: Literal["tiny", "smollm2-135m", "llama-3.2-1b", "llama-3-8b"] | None = None
    """Use random weights in this shape."""
    dtype: Dtype = "auto"
    """Every contender's precision. auto: 16 bits only where the hardware has them."""
    strategy: Strategy = AdapterOptions().strategy
    rank: PositiveInt = AdapterOptions().rank
    optimizer: Literal["muon", "adamw"] = "adamw"
    """lora_ffn's. The peers have AdamW, and only with it are the losses comparable."""
    ours: list[str] = [""]
    """Further options of lora_ffn, as one contender each: --ours "" quantize=int8 "compile=on int8_backward=off"."""
    theirs: list[str] = [""]
    """Settings of the peers, likewise: --theirs pack_tokens=480 "pack_tokens=960 peer_attention=eager"."""
    lr: PositiveFloat = 5e-4
    batch_size: PositiveInt = 16
    steps: int = Field(default=4, ge=2)
    """The first step is not timed."""
    repeats: PositiveInt = 1
    """Rounds of all contenders in turn. The report gives medians."""
    as_json: bool = False


@dataclass(frozen=True)
class Workload:
    model: str
    adapter: str  # the folder that every contender starts from
    rows: str  # JSONL for lora_ffn
    examples: str  # the same rows as token ids, by step, for the peers
    tokens: list[int]  # in each step
    dtype: str
    hardware: str
    flops: float = 0  # the measured rate of matrix products
    limit: float = 0  # tokens a second if only the needed frozen products were computed, at that rate
    lrs: list[float] | None = None  # of each step of the loops, in place of a constant rate
