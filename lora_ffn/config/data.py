"""Where the rows come from, and how a row becomes tokens."""

from typing import Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from lora_ffn.config.base import Options

RowKind = Literal["replies", "pairs", "labelled", "prompts"]
"""What an objective trains on: replies or text to learn, chosen and rejected replies, good and bad ones, or prompts."""


class FormatOptions(Options):
    """How a row becomes tokens. A run remembers these for evaluation and generation."""

    prompt_column: str | None = None
    """The column that holds the user's message. Each column option also takes a path: answers.text.0."""
    completion_column: str | None = None
    """The column that holds the reply to learn, or a whole chat."""
    chosen_column: str | None = None
    """The column that holds the better reply of a pair, or its whole chat."""
    rejected_column: str | None = None
    """The column that holds the worse reply of a pair, or its whole chat."""
    label_column: str | None = None
    """The column that says whether the reply is good or bad."""
    text_column: str | None = None
    """The column that holds plain text, for continued pretraining."""
    prompt_template: str | None = None
    """Build the user's message from several columns: "Translate {text} into {language}"."""
    system: str | None = None
    """A system prompt for the rows that have none."""
    system_file: str | None = None
    """A text file that holds the system prompt."""
    chat_template: str | None = None
    """A Jinja file, or a model whose template to borrow, in place of the model's own."""
    chat_template_kwargs: dict[str, JsonValue] | None = None
    """Arguments of the template, as JSON: '{"enable_thinking": false}'."""
    template_date: str | None = Field(default=None, pattern=r"^\d{4}-\d\d-\d\d$")
    """The date for templates that print one, as YYYY-MM-DD. By default today."""
    drop_reasoning: bool = False
    """Train on the answers alone, without the reasoning before them."""
    learn: Literal["replies", "all"] = "replies"
    """Which tokens carry the loss."""
    max_length: PositiveInt | None = None
    """The longest example, in tokens. By default the model's context length."""


class SourceOptions(Options):
    data: list[str] = Field(default=[])
    """Files, folders or one hub data set."""
    data_config: str | None = None
    """The configuration of a hub data set."""
    data_revision: str | None = None
    """The branch, tag or commit of a hub data set."""
    split: str | None = None
    """The split of a hub data set or folder, the sheet of a workbook, or the key of a JSON file's rows."""
    encoding: str = "utf-8"
    """The encoding of text files."""
    skip_invalid: bool = False
    """Drop and count invalid rows instead of stopping."""


class DataOptions(FormatOptions, SourceOptions):
    data_weights: list[PositiveFloat] = Field(default=[])
    """Each --data source's share of the rows trained on: 3 1. Each then has its own held-out loss."""
    train_tokens: list[str] = Field(default=[])
    """Train these tokens' rows of the embedding and the head too. Any that the tokenizer lacks is added to it."""
    eval_data: list[str] = Field(default=[])
    """Held-out rows. By default they are drawn from --data."""
    eval_split: str | None = None
    """The split or sheet that holds the held-out rows, in --eval-data or else in --data."""
    eval_fraction: float = Field(default=0.1, ge=0, lt=1)
    """The share of --data to hold out. 0: no held-out split and no evaluation."""
    max_eval_rows: PositiveInt = 256
    """Hold out no more than about this many rows of --data."""
    seed: NonNegativeInt = 0
    """Seeds the adapters, the row order and the held-out split."""
    split_seed: NonNegativeInt | None = None
    """Seeds the held-out split alone. By default --seed."""
