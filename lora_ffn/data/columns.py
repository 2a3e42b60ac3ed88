"""The column names that say what a column holds, as `plain_name` spells them."""

import re
from functools import lru_cache

CHATS = ("messages", "conversations", "conversation", "chat", "contents")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "user", "human", "问题", "指令")
INPUTS = ("context", "input", "inputs", "输入")  # added to the prompt; the prompt itself where there is no other
REPLIES = (
    *("completion", "output", "outputs", "answer", "response", "reply", "solution", "target", "targets", "assistant"),
    *("答案", "回答", "输出"),
)
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "preamble")
HISTORIES = ("history", "chat_history")
REASONINGS = ("reasoning_content", "reasoning", "thinking")
TOOLS = ("tools", "functions", "tool_config")
# A question is incomplete without these, and only the user knows how to word them into it.
EVIDENCE = ("choices", "options", "passage", "document", "documents", "article", "schema", "table")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
# Beside any other column, "text" is more likely an input with its label than a document.
METADATA = ("id", "idx", "index", "url", "title", "source", "meta", "metadata", "date", "timestamp", "language", "lang")

KNOWN_COLUMNS = frozenset(
    (*CHATS, *PROMPTS, *INPUTS, *REPLIES, *SYSTEMS, "answers", "text", "chosen", "rejected", "input_ids")
)


@lru_cache(maxsize=4096)
def plain_name(name: object) -> str:
    """One spelling for "System prompt", "system-prompt" and "systemPrompt"."""
    return "_".join(re.sub(r"(?<=[a-z])(?=[A-Z])|-", " ", str(name)).casefold().split())
