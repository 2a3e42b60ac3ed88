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
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")

KNOWN_COLUMNS = frozenset((*CHATS, *PROMPTS, *INPUTS, *REPLIES, *SYSTEMS, "text", "chosen", "rejected", "input_ids"))


@lru_cache(maxsize=4096)
def plain_name(name: object) -> str:
    """One spelling for "System prompt", "system-prompt" and "systemPrompt"."""
    return "_".join(re.sub(r"(?<=[a-z])(?=[A-Z])|-", " ", str(name)).casefold().split())
