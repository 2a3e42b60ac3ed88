"""Answer prompts, in batches or as a stream."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import TextStreamer

from lora_ffn.config.inference import ChatConfig, GenerateConfig
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.conversation import Conversation, last_text
from lora_ffn.data.prepare import read_conversations
from lora_ffn.errors import LoraFfnError
from lora_ffn.generation.decode import Progress, complete, reply_text, unreported, was_cut_off
from lora_ffn.loading.arguments import resolve_args
from lora_ffn.loading.rows import data_options
from lora_ffn.loading.target import Loaded, find_target, open_target
from lora_ffn.outputs.files import check_table, write_table


@dataclass(frozen=True)
class Reply:
    prompt: str
    """The last message before the reply."""
    completion: str
    cut_off: bool
    """The reply reached `max_new_tokens` or the end of the model's context."""


def generate(
    target: str | Path | GenerateConfig | None = None,
    prompt: str | Sequence[str] | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    data: Any = None,
    progress: Progress = unreported,
    **options: Any,
) -> list[Reply]:
    """A reply to each prompt, or to each row of `data`, in order. `options` are the fields of `GenerateConfig`.

    A row that already ends in a reply is answered without it.
    """
    config, given = resolve_args(
        GenerateConfig, target, options | ({} if prompt is None else {"prompt": prompt}), model, tokenizer, data
    )
    if bool(config.prompt) == (bool(config.data) or given.rows is not None):
        raise LoraFfnError("Pass either --prompt or --data.")
    found = find_target(config, given.model, tokenizer)
    if config.output:
        check_table(config.output, "--output", config, found.record, overwrite=config.overwrite)
    if config.prompt:
        conversations = [Conversation(messages=[{"role": "user", "content": text}]) for text in config.prompt]
    else:
        conversations = list(
            read_conversations(data_options(found, config, given.rows), given.rows, need_replies=False)
        )
    chat = found.chat
    stop_ids = chat.stop_ids
    prompts = [_prompt(chat, conversation, config.raw) for conversation in conversations]

    with open_target(found, given.model) as loaded:
        outputs = complete(
            loaded.model,
            [ids for _, ids in prompts],
            stop_ids,
            max_new_tokens=config.max_new_tokens,
            sampling=config,
            batch_size=config.batch_size,
            progress=progress,
        )
        replies = [
            Reply(text, reply_text(chat.tokenizer, ids), was_cut_off(loaded.model, asked, ids, config.max_new_tokens))
            for (text, asked), ids in zip(prompts, outputs, strict=True)
        ]
    if cut := sum(reply.cut_off for reply in replies):
        message = "%d of %d replies were cut off at --max-new-tokens %d or at the end of the model's context."
        logging.getLogger(__name__).warning(message, cut, len(replies), config.max_new_tokens)
    if config.output:
        write_table(config.output, [vars(reply) for reply in replies], overwrite=config.overwrite)
    return replies


def _prompt(chat: ChatFormat, conversation: Conversation, raw: bool) -> tuple[str, list[int]]:
    messages = list(conversation.messages)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    text = last_text(messages)
    return text, chat.raw_ids(text) if raw else chat.prompt_ids(messages, conversation.tools)


def stream_reply(loaded: Loaded, messages: list[dict[str, Any]], config: ChatConfig, show: Callable[[str], Any]) -> str:
    """The next reply of a chat. `show` receives it piece by piece."""
    chat = loaded.chat

    class Streamer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            show(text)

    streamer = Streamer(chat.tokenizer, clean_up_tokenization_spaces=False)
    (ids,) = complete(
        loaded.model,
        [chat.prompt_ids(messages)],
        chat.stop_ids,
        max_new_tokens=config.max_new_tokens,
        sampling=config,
        on_token=lambda token: token in chat.stop_ids or streamer.put(torch.tensor([token])),
    )
    streamer.end()
    return reply_text(chat.tokenizer, ids)
