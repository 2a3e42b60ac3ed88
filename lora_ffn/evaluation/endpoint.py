"""Score the replies of a server that speaks the OpenAI API."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lora_ffn.config.data import FormatOptions
from lora_ffn.config.inference import ENDPOINT_KEY_VARIABLE, EvalConfig
from lora_ffn.config.model import ModelOptions
from lora_ffn.data.chat.vocabulary import Vocabulary
from lora_ffn.data.conversation import Message, with_system
from lora_ffn.data.corpus import Corpus
from lora_ffn.data.values import dump_json
from lora_ffn.errors import LoraFfnError
from lora_ffn.evaluation.choose import Metric, generates
from lora_ffn.evaluation.replies import score_replies
from lora_ffn.evaluation.score import drawn_rows, reply_room
from lora_ffn.evaluation.scores import Scores
from lora_ffn.evaluation.tasks import Task, find_tasks
from lora_ffn.generation.answers import answer_reader, written_calls
from lora_ffn.generation.decode import Progress
from lora_ffn.loading.target import Target
from lora_ffn.terminal import printable, shortened

REQUESTS_AT_ONCE = 8
_END = "<|end_of_message|>"
_PRINTS_ALL = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}:\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def unknown_target(config: EvalConfig) -> Target:
    """For reading rows when no run is named: a token is a byte, and the template takes any chat."""
    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, chat_template=_PRINTS_ALL)
    return Target(ModelOptions(), None, None, tokenizer, FormatOptions.part_of(config), None, False, Vocabulary())


def score_endpoint(
    target: Target, corpus: Corpus, metrics: dict[str, Metric], config: EvalConfig, progress: Progress
) -> tuple[str, Scores]:
    """What to call the endpoint, and its scores on the rows that the `target` is scored on."""
    if not (metrics := {name: metric for name, metric in metrics.items() if generates([name])}):
        raise LoraFfnError("An endpoint gives replies and no loss. Add exact_match or chrf to --metrics.")
    chat, rows = target.chat, drawn_rows(corpus, config)
    tasks = find_tasks(chat, corpus, rows)
    room, replies = reply_room(chat, tasks, config), []
    with _connected(config.endpoint or "") as client, ThreadPoolExecutor(config.batch_size or REQUESTS_AT_ONCE) as pool:
        model = config.endpoint_model or _only_model(client)

        def ask(task: Task) -> tuple[str, bool]:
            limit = min(room, target.context - len(task.prompt_ids)) if target.context else room
            return _reply(client, model, with_system(task.history, chat.options.system), task, limit)

        for reply in pool.map(ask, tasks):
            replies.append(reply)
            progress(f"the endpoint gave {len(replies):,} of {len(tasks):,} replies")
    scores = score_replies(tasks, replies, metrics, answer_reader(chat.template), config.extract)
    return f"{model} (endpoint)", replace(scores, rows=len(rows))


def changed_replies(target: Target, first: Scores, second: Scores) -> int:
    """How many prompts the two answer differently, apart from their reasoning and the spelling of calls."""
    final_text = answer_reader(target.chat.template)

    def answers(scores: Scores) -> Iterator[Any]:
        for prediction in scores.predictions:
            text = final_text(prediction.text)
            calls = [call for call in written_calls(text) if call[1]]  # any JSON with a "name" passes for a bare one
            yield calls or text

    return sum(a != b for a, b in zip(answers(first), answers(second), strict=True))


@contextmanager
def _connected(url: str) -> Iterator[Any]:
    """A client that sends to this address alone, and sends none of the user's OpenAI credentials."""
    import openai  # slow to import, and most evaluations need none of it

    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or not url.isprintable():
            raise ValueError
    except ValueError:
        raise LoraFfnError("--endpoint takes the API's base URL, as in http://127.0.0.1:8080/v1.") from None
    key = os.environ.get(ENDPOINT_KEY_VARIABLE, "").strip()
    if parts.username or parts.password or not (key.isascii() and key.isprintable()):
        raise LoraFfnError(f"Put the key in {ENDPOINT_KEY_VARIABLE}, in ASCII and on one line, and not in the URL.")
    is_local = parts.hostname in ("127.0.0.1", "localhost", "::1")  # and so not for a proxy
    http = openai.DefaultHttpxClient(follow_redirects=False, trust_env=not is_local)
    unsent: Any = dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.Omit())
    base = url.rstrip("/").removesuffix("/chat/completions") + "/v1" * (not parts.path.strip("/"))
    try:
        with openai.OpenAI(base_url=base, api_key=key or "none", default_headers=unsent, http_client=http) as client:
            yield client
    except openai.APIConnectionError as error:
        raise LoraFfnError(f"No answer from {url}: {error.__cause__ or error}. Is the server running?") from None
    except openai.APIStatusError as error:
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        fix = f" Set {ENDPOINT_KEY_VARIABLE}." if error.status_code in (401, 403) else ""
        raise LoraFfnError(f"{url} answered {error.status_code}: {shortened(printable(str(said)), 400)}{fix}") from None


@contextmanager
def _reading(client: Any) -> Iterator[None]:
    """The client checks nothing in an answer."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        raise LoraFfnError(f"{client.base_url} does not answer as the OpenAI API does. Check --endpoint.") from None


def _only_model(client: Any) -> str:
    with _reading(client):
        names = [str(model.id) for model in client.models.list().data]
    if len(names) != 1:
        offered = shortened(printable(", ".join(names)), 400) or "none"
        raise LoraFfnError(f"Name the endpoint's model with --endpoint-model. It lists: {offered}.")
    return names[0]


def _reply(client: Any, model: str, messages: list[Message], task: Task, limit: int) -> tuple[str, bool]:
    """The text, followed by any calls as JSON, and whether it was cut off."""
    import openai

    request = {"model": model, "messages": list(map(_for_the_api, messages)), "temperature": 0}
    request |= {"tools": task.tools} if task.tools else {}
    with _reading(client):
        try:
            answer = client.chat.completions.create(**request, max_tokens=limit)
        except openai.BadRequestError as error:  # some servers know only the old name, and some refuse it
            if error.param != "max_tokens":
                raise
            answer = client.chat.completions.create(**request, max_completion_tokens=limit)
        choice = answer.choices[0]
        calls = [
            f'{{"name": {json.dumps(call.function.name)}, "arguments": {call.function.arguments}}}'
            for call in choice.message.tool_calls or ()
        ]
        return "".join([choice.message.content or "", *calls]), choice.finish_reason == "length"


def _for_the_api(message: Message) -> Message:
    sent: Message = {key: message[key] for key in ("role", "content", "tool_call_id") if key in message}
    if calls := message.get("tool_calls"):
        functions = [call["function"] | {"arguments": dump_json(call["function"]["arguments"])} for call in calls]
        sent["tool_calls"] = [call | {"function": own} for call, own in zip(calls, functions, strict=True)]
    return sent
