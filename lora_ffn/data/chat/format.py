"""Conversations to token ids and labels, with the model's own chat template."""

import copy
import json
import os
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from lora_ffn.config.data import FormatOptions
from lora_ffn.data.chat.replies import (
    MANY_REPLIES,
    Draft,
    check_nothing_dropped,
    context_and_reply,
    contexts_and_replies,
    draft_chat,
    outline,
    split_reasoning,
)
from lora_ffn.data.chat.template import Template
from lora_ffn.data.chat.tokens import BREAK, Encoder, shared_length
from lora_ffn.data.chat.vocabulary import Vocabulary
from lora_ffn.data.conversation import Conversation, Message, Tools, with_system
from lora_ffn.data.example import IGNORE, Example
from lora_ffn.data.read.files import open_text
from lora_ffn.data.rows.messages import read_messages
from lora_ffn.data.rows.tools import read_tools
from lora_ffn.data.values import MAX_ROW_CHARACTERS, TOO_LARGE, InvalidRow
from lora_ffn.errors import LoraFfnError

# For a base model: the prompt, the completion and EOS, with nothing between them.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}"
    "{% elif message['role'] == 'system' %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
)

# One example as ids: context and learned runs in turn, starting with context.
Parts = list[list[int]]


class TooLong(Exception):
    def __init__(self, length: int, limit: int) -> None:
        super().__init__(f"it has {length:,} tokens, and the limit is {limit:,} (--max-length).")


@dataclass(frozen=True)
class Question:
    """One learned reply, with what inference would feed the model to get it."""

    prompt_ids: list[int]
    history: list[Message]
    reply: Message


def resolve_system(options: FormatOptions) -> FormatOptions:
    """Only the format options among `options`, with the system file read into `system`."""
    changes: dict[str, Any] = {}
    if options.system_file:
        if options.system:
            raise LoraFfnError("Pass --system or --system-file, not both.")
        with open_text(Path(options.system_file).expanduser(), getattr(options, "encoding", "utf-8")) as file:
            changes = {"system": file.read().strip(), "system_file": None}
        if not changes["system"]:
            raise LoraFfnError(f"The system file {options.system_file} is empty. Fill it in, or leave the option out.")
    return FormatOptions.part_of(options, **changes)


def _read_template(name: str) -> Any:
    if "{{" in name or "{%" in name:
        return name
    if os.path.isfile(path := Path(name).expanduser()):
        with open_text(path, "utf-8") as file:
            return file.read()
    if path.suffix in (".jinja", ".j2", ".txt"):
        raise LoraFfnError(f"--chat-template: there is no file {name}.")
    from transformers import AutoTokenizer

    try:
        template = AutoTokenizer.from_pretrained(name, trust_remote_code=False).chat_template
    except (OSError, ValueError) as error:
        raise LoraFfnError(f'--chat-template "{name}" is neither a file nor a model that loads: {error}') from None
    if not template:
        raise LoraFfnError(f"--chat-template: {name} has no chat template. Name an instruct model or a Jinja file.")
    return template


class ChatFormat:
    """How one tokenizer and template write conversations, for training and inference alike.

    `tokenizer` is a copy that carries the template in use. `options` are resolved: they name no file.
    Stop tokens and prompts outside the model's `vocabulary` are refused.
    """

    def __init__(
        self, tokenizer: Any, options: FormatOptions | None = None, vocabulary: Vocabulary | None = None
    ) -> None:
        self.vocabulary = vocabulary or Vocabulary()
        options = resolve_system(options or FormatOptions())
        self.encoder = Encoder(tokenizer)
        self.tokenizer = copy.copy(tokenizer)
        if options.chat_template:
            self.tokenizer.chat_template = _read_template(options.chat_template)
        elif not tokenizer.chat_template:
            self.tokenizer.chat_template = "{{ bos_token }}" * len(self.encoder.start_ids) + PLAIN_TEMPLATE
        source = str(self.tokenizer.chat_template)
        self.is_plain = source.endswith(PLAIN_TEMPLATE)
        day = options.template_date or (date.today().isoformat() if "strftime_now" in source else None)
        self.options = options.replace(chat_template=None, template_date=day)
        self.template = Template(self.tokenizer, self.encoder, self.options)
        self._checked: set[tuple[Any, ...]] = set()

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply: the template's end of turn, and EOS."""
        stops = (self.template.ending.stop, self.template.call_ending.stop, self.tokenizer.eos_token)
        ids = self.tokenizer.convert_tokens_to_ids([stop for stop in dict.fromkeys(stops) if stop])
        self.vocabulary.check(self.tokenizer, ids, written=True, subject="Replies are to end at")
        return ids

    def encode(self, conversation: Conversation) -> list[Example]:
        """One example, or several where the template rewrites earlier turns. No length limit applies."""
        examples = []
        for parts in self.tokenize([(conversation, self.draft(conversation))])[0]:
            labels = [token if i % 2 else IGNORE for i, part in enumerate(parts) for token in part]
            examples.append(Example([token for part in parts for token in part], labels))
        return examples

    def prompt_ids(self, messages: list[Message], tools: Tools = None) -> list[int]:
        """The context in which a reply to `messages` is trained, and so what inference must feed."""
        try:
            ids = self.encoder.encode([self.prompt_text(read_messages(messages, "messages"), read_tools(tools))])[0]
            self.vocabulary.check(self.tokenizer, ids)
            return ids
        except InvalidRow as error:
            raise LoraFfnError(f"The prompt cannot be used: {error}") from None

    def prompt_text(self, messages: list[Message], tools: Tools) -> str:
        """Of messages and tools that have been read already."""
        messages = [*with_system(messages, self.options.system), {"role": "assistant", "content": "?"}]
        messages, tools = self._adapt(messages, tools)
        self._check(messages, tools, [len(messages) - 1])
        return _whole(self.template.render(messages[:-1], tools, prompt=True))

    def raw_ids(self, text: str) -> list[int]:
        """A prompt that the template has no part in. It gets no second BOS."""
        text = self._from_bos(_whole(text))
        has_bos = bool(self.encoder.start_ids) and text.startswith(self.tokenizer.bos_token)
        ids = self.tokenizer(text, add_special_tokens=not has_bos)["input_ids"]
        self.vocabulary.check(self.tokenizer, ids, subject="The prompt holds")
        return ids

    def questions(self, conversation: Conversation) -> list[Question]:
        messages, tools = conversation.messages, conversation.tools
        return [
            Question(self.prompt_ids(messages[:i], tools), messages[:i], messages[i])
            for i in conversation.learned_turns
        ]

    def draft(self, conversation: Conversation, limit: int | None = None) -> list[Draft]:
        """The examples as text, of which a pre-tokenized row has none. A long chat over `limit` raises `TooLong`."""
        if conversation.example:
            return []
        if conversation.text is not None:
            return [[_whole(self._through_eos(self._from_bos(conversation.text)))]]
        messages = with_system(conversation.messages, self.options.system)
        turns = Conversation(messages).learned_turns
        if not turns or turns[0] == 0:
            raise InvalidRow("a chat needs a question and a reply to learn.")
        messages, tools = self._adapt(messages[: turns[-1] + 1], conversation.tools)
        if limit and len(turns) > MANY_REPLIES:  # spare it an example for each reply, if all would be left out
            last = _whole("".join(context_and_reply(self.template, messages[:-1], messages[-1], tools)))
            if len(last) > MAX_ROW_CHARACTERS:
                raise InvalidRow(TOO_LARGE)
            if (length := len(self.encoder.encode([last])[0])) > limit:
                raise TooLong(length, limit)
        self._check(messages, tools, turns)
        return [list(map(_whole, draft)) for draft in draft_chat(self.template, messages, tools, turns)]

    def alters_replies(self, conversation: Conversation, drafts: list[Draft]) -> bool:
        """Whether the template wrote the text of a learned reply otherwise than the row does."""
        for turn, (_, written) in zip(conversation.learned_turns, contexts_and_replies(drafts), strict=True):
            message, written = conversation.messages[turn], written.replace(BREAK, "")
            reasoning = "" if self.options.drop_reasoning else message.get("reasoning_content") or ""
            if split_reasoning(message)[1] not in written or reasoning.strip("\n") not in written:
                return True
        return False

    def tokenize(self, rows: list[tuple[Conversation, list[Draft]]]) -> list[list[Parts]]:
        """Many rows with their drafts as ids, in one call of the tokenizer."""
        encoded = iter(self.encoder.encode_parts([draft for _, drafts in rows for draft in drafts]))
        results = []
        for row, drafts in rows:
            examples = [_parts(row.example)] if row.example else [next(encoded) for _ in drafts]
            if row.text is not None:
                examples = [self._document(examples[0][0])]
            elif self.options.learn == "all":
                examples = _learn_all(examples)
            results.append(examples)
        return results

    def _document(self, ids: list[int]) -> Parts:
        start, eos = self.encoder.start_ids, self.tokenizer.eos_token_id
        ids = ids if ids[: len(start)] == start else start + ids
        return [ids[:1], ids[1:] if eos is None or ids[-1:] == [eos] else [*ids[1:], eos]]

    def _from_bos(self, text: str) -> str:
        """Without white space before a BOS of its own, which would hide it and so get it a second one."""
        return bare if self.encoder.start_ids and (bare := text.lstrip()).startswith(self.tokenizer.bos_token) else text

    def _through_eos(self, text: str) -> str:
        """Without white space after an EOS of its own."""
        return bare if (eos := self.tokenizer.eos_token) and (bare := text.rstrip()).endswith(eos) else text

    def _without_ends(self, messages: list[Message]) -> list[Message]:
        """Without a BOS or an EOS where the plain template writes one."""
        bos, eos = self.tokenizer.bos_token if self.encoder.start_ids else "", self.tokenizer.eos_token or ""
        first = messages[0] | {"content": self._from_bos(messages[0]["content"]).removeprefix(bos)}
        return [
            m | {"content": self._through_eos(m["content"]).removesuffix(eos)} if m["role"] == "assistant" else m
            for m in (first, *messages[1:])
        ]

    def _adapt(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        if self.options.drop_reasoning:
            messages = [_without_reasoning(m) if m["role"] == "assistant" else m for m in messages]
        if self.is_plain:  # without a template, the data is the only place for special tokens
            messages = self._without_ends(messages)
        else:
            messages, tools = self.encoder.escape(messages), self.encoder.escape(tools)
        return [self.template.adapt(message) for message in messages], tools

    def _check(self, messages: list[Message], tools: Tools, turns: list[int]) -> None:
        if (key := outline(messages, tools, turns)) not in self._checked:
            check_nothing_dropped(self.template, messages, tools, turns)
            self._checked.add(key)

    def identity(self) -> str:
        """Everything that decides the ids."""
        tokenizer = self.tokenizer
        settings = [tokenizer.chat_template, tokenizer.special_tokens_map, self.options.model_dump(), self.vocabulary]
        return json.dumps(settings, sort_keys=True, default=str) + self.encoder.definition


def _whole(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRow(
            f"it holds half of a character ({text[error.start]!a}), as in a cut emoji. Remove it."
        ) from None
    return text


def _parts(example: Example) -> Parts:
    runs = groupby(zip(example.input_ids, example.labels, strict=True), key=lambda pair: pair[1] == IGNORE)
    return [[token for token, _ in run] for _, run in runs]


def _without_reasoning(message: Message) -> Message:
    kept = {key: value for key, value in message.items() if key != "reasoning_content"}
    return kept | {"content": split_reasoning(message)[1]}


def _learn_all(examples: list[Parts]) -> list[Parts]:
    """Every token but the first. What an example shares with the one before it is learned there."""
    results = []
    previous: list[int] = []
    for parts in examples:
        ids = [token for part in parts for token in part]
        start = max(1, min(shared_length(previous, ids), len(parts[0])))
        results.append([ids[:start], ids[start:]])
        previous = ids
    return results
