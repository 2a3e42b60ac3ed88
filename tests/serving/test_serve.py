import json
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx2
import openai
import pytest
import torch

from lora_ffn import LoraFfnError, add_adapters, generate, serve
from lora_ffn.cli import main
from lora_ffn.generation import choose, drafts
from lora_ffn.generation.cache import SharedCache
from lora_ffn.serving import app
from tests.data.templates import source
from tests.families import FAMILIES
from tests.serving.support import ask, client_of, serving, wait_until
from tests.tiny import randomize_adapters, tiny_model, tiny_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
PROMPTS = ["cat 1", "DOG 3", "cat 11, and a longer tail é", "Hello"]


@pytest.fixture(scope="module")
def other(tiny_folder, tmp_path_factory):
    """A stock PEFT folder on other matrices, whose replies are noise."""
    folder = tmp_path_factory.mktemp("peft") / "other"
    model = tiny_model()
    model.name_or_path = tiny_folder
    randomize_adapters(add_adapters(model, "attention", rank=2), 0.3).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def both(run, other, tiny_folder):
    with serving(run, other, tiny_folder, names=["run", "other", "base"], max_new_tokens=12) as pair:
        yield pair


@pytest.fixture
def server(both):
    yield both[0]
    wait_until(lambda: not both[0].scheduler.pending)


@pytest.fixture
def client(both, server):
    return both[1]


@pytest.fixture
def script(monkeypatch):
    """Makes every reply this text, and then the end of its turn."""

    def write(text):
        ids = [*tiny_tokenizer()(text)["input_ids"], 2]

        def scripted(_, choices):
            positions = [min(len(own.tokens) + len(guesses), len(ids) - 1) for own, _, guesses in choices]
            return torch.tensor([[ids[position], 1.0] for position in positions])

        monkeypatch.setattr(choose, "_choose", scripted)

    return write


@pytest.fixture
def gate(monkeypatch):
    """Each forward pass waits for `permits`, and adds its number of rows to `passes`."""
    permits, passes, feed = threading.Semaphore(0), [], SharedCache.feed

    def held(self, spans, *rest):
        assert permits.acquire(timeout=30)
        passes.append(len(spans))
        return feed(self, spans, *rest)

    monkeypatch.setattr(SharedCache, "feed", held)
    yield permits, passes
    permits.release(10_000)


def post(server, body, path="chat/completions", **options):
    body = json.dumps(body) if isinstance(body, dict) else body
    return httpx2.post(f"{server.url}/{path}", content=body, trust_env=False, **options)


def test_concurrent_replies_of_each_run_and_the_base_are_generates(client, run, other, tiny_folder):
    expected = {
        (name, reply.prompt): reply
        for name, folder in {"run": run, "other": other, "base": tiny_folder}.items()
        for reply in generate(folder, PROMPTS, max_new_tokens=12, dtype="float32")
    }
    assert len({expected[name, "cat 1"].completion for name in ("run", "other", "base")}) == 3

    def both_ways(key):
        whole = ask(client, key[1], key[0]).choices[0]
        pieces = [chunk.choices[0].delta.content or "" for chunk in ask(client, key[1], key[0], stream=True)]
        return whole.message.content, "".join(pieces), whole.finish_reason

    with ThreadPoolExecutor(len(expected)) as pool:
        for reply, got in zip(expected.values(), pool.map(both_ways, expected), strict=True):
            assert got == (reply.completion, reply.completion, "length" if reply.cut_off else "stop")


def test_models_and_usage(client):
    assert [model.id for model in client.models.list()] == ["run", "other", "base"]
    assert client.models.retrieve("other").id == "other"
    system = {"role": "system", "content": "Be brief."}
    chat = [system, {"role": "user", "content": "cat 1"}]
    read = len(tiny_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
    *chunks, last = ask(client, "cat 1", n=2, stream=True, stream_options={"include_usage": True})
    for usage in (ask(client, "cat 1", n=2).usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (read, 8, read + 8)
    assert sorted(own.index for chunk in chunks for own in chunk.choices if own.finish_reason) == [0, 1]
    own = client.chat.completions.create(model="run", messages=[system | {"content": "Be"}, chat[1]])
    assert own.usage.prompt_tokens == read - len(" brief."), "a request's system prompt replaces the run's"


def test_plain_completions_take_text_tokens_or_several(client, other):
    expected = [
        reply.completion for reply in generate(other, ["ab", "cd"], raw=True, max_new_tokens=5, dtype="float32")
    ]
    ids = tiny_tokenizer()(["ab", "cd"])["input_ids"]
    for prompt, texts in [("ab", expected[:1]), (ids[0], expected[:1]), (["ab", "cd"], expected), (ids, expected)]:
        assert [c.text for c in client.completions.create(model="other", prompt=prompt, max_tokens=5).choices] == texts
    chunks = client.completions.create(model="other", prompt="ab", max_tokens=5, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0]


def test_a_stop_string_ends_the_work_and_is_never_sent(client, script):
    script("é one EN two END three")
    whole = ask(client, "?", stop=["three", "END"], max_tokens=99)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("é one EN two ", "stop")
    assert whole.usage.completion_tokens == len("é one EN two END".encode())
    pieces = [chunk.choices[0].delta.content for chunk in ask(client, "?", stop="END", max_tokens=99, stream=True)]
    assert [piece for piece in pieces if piece] == [*"é one ", "EN ", *"two "]


def test_a_seed_repeats_a_sample(client):
    def texts(**options):
        return [choice.message.content for choice in ask(client, "?", "base", temperature=1, n=2, **options).choices]

    assert texts(seed=-5) == texts(seed=-5) != texts(seed=6)
    assert len({*texts(), *texts()}) == 4
    assert len(set(texts(top_p=0))) == 1


def test_requests_join_one_batch(server, client, gate):
    permits, passes = gate
    with ThreadPoolExecutor(5) as pool:
        answers = pool.map(lambda number: ask(client, str(number), "other"), range(5))
        wait_until(lambda: server.scheduler.pending == 5)
        permits.release(1000)
        assert len(list(answers)) == 5
    assert max(passes) == 5


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_place(server, client, gate, script, stream, monkeypatch):
    monkeypatch.setattr(drafts, "MOST_TOKENS", 0)  # so that tokens count passes
    permits, passes = gate
    script("x" * 400)
    body = json.dumps({"model": "other", "messages": HELLO, "max_tokens": 400, "stream": stream})
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        permits.release(3)
        wait_until(lambda: len(passes) == 3)
        [reply] = [reply for replies in server.scheduler._replies.values() for reply in replies.values()]
    wait_until(lambda: reply.abandoned)
    permits.release(1000)
    wait_until(lambda: not server.scheduler.pending)
    assert len(reply.completion.tokens) <= 4


@pytest.mark.parametrize(
    ("changes", "status", "param"),
    [
        ({"model": "HuggingFaceTB/SmolLM2-135M"}, 404, "model"),
        ({"model": None}, 400, "model"),
        ({"messages": []}, 400, "messages"),
        ({"messages": "Hello"}, 400, "messages"),
        ({"messages": [{"role": "wizard", "content": "Hi"}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 600}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 300_000}]}, 413, None),
        ({"max_tokens": 512}, 400, "messages"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"n": 1000}, 400, "n"),
        ({"stop": [""]}, 400, "stop"),
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"chat_template": "{{ 1 }}"}, 400, "chat_template"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "tools"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
    ],
)
def test_a_bad_request_gets_the_apis_error(server, changes, status, param):
    response = post(server, {"model": "run", "messages": HELLO, "stream": True} | changes)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (status, "invalid_request_error", param)


def test_bad_bodies_prompts_and_routes(server, client):
    for body in (b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"model": "run", "model": "base"}'):
        assert post(server, body).status_code == 400
    assert post(server, iter([b" " * 2**16] * 5)).json()["error"]["code"] == "request_too_large"
    assert post(server, {}, "embeddings").json()["error"]["message"].startswith("Not Found")
    for prompt in ("", [], [9999], [-1], ["a"] * 200):
        with pytest.raises(openai.BadRequestError):
            client.completions.create(model="run", prompt=prompt)
    neutral = {"frequency_penalty": 0.0, "logprobs": False, "user": "me", "stop": None, "temperature": 1e-30}
    assert ask(client, "cat 1", **neutral).choices[0].message.content == "mew"


def test_a_full_queue_is_a_rate_limit(client, monkeypatch):
    monkeypatch.setattr(app, "MAX_PENDING", 2)
    with pytest.raises(openai.RateLimitError):
        ask(client, "?", n=3)


@pytest.mark.parametrize(("error", "message"), [(torch.OutOfMemoryError, "Out of memory"), (KeyError, "See its log")])
def test_the_server_outlives_a_failure(server, client, monkeypatch, error, message):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(SharedCache, "feed", fail)
        with pytest.raises(openai.InternalServerError, match=message):
            ask(client, "cat 1")
        with pytest.raises(openai.APIError, match=message):
            list(ask(client, "cat 1", stream=True))
    assert ask(client, "cat 1").choices[0].message.content == "mew"
    assert {sampler.pass_tokens for sampler in server.scheduler._samplers.values()} == {2048}


def test_without_a_key_no_web_page_is_answered(server):
    body = {"model": "run", "messages": HELLO}
    for headers in ({"host": "pages.example"}, {"origin": "https://pages.example"}, {"origin": "null"}):
        assert post(server, body, headers=headers).status_code == 403
    assert post(server, body, headers={"origin": "http://localhost:3000"}).status_code == 200


def test_another_address_needs_a_key(run, monkeypatch, capsys):
    monkeypatch.setenv("LORA_FFN_API_KEY", " ")
    with pytest.raises(SystemExit):
        main(["serve", str(run), "--host", "localhost", "--port", "0"])
    assert "needs an API key" in capsys.readouterr().err
    monkeypatch.setenv("LORA_FFN_API_KEY", "secret")
    with serving(run) as (server, client):
        for call in (client.models.list, lambda: client.models.retrieve("run"), lambda: ask(client, "cat 1")):
            with pytest.raises(openai.AuthenticationError):
                call()
        assert post(server, {}, "completions").status_code == 401
        assert ask(client.with_options(api_key="secret"), "cat 1").choices[0].message.content == "mew"


def test_what_cannot_be_served_is_explained(server, run, tiny_folder, tmp_path):
    with pytest.raises(LoraFfnError, match="another --host or --port"):
        serve(run, port=urlsplit(server.url).port)
    with pytest.raises(LoraFfnError, match='Two runs would be called "run"'):
        serve(run, run, port=0)
    with pytest.raises(LoraFfnError, match="different bases"):
        serve(run, shutil.copytree(tiny_folder, tmp_path / "copy"), port=0)


def test_tool_calls_go_out_and_their_results_come_back(run, script):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    script('Yes.\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>')
    short = source("qwen2_5").replace("You are provided with function signatures within <tools></tools> XML tags", "")
    short = short.replace("For each function call, return a json object with function name and arguments within", "")
    short = short.replace("You may call one or more functions to assist with the user query.", "")
    with serving(run, chat_template=short) as (_, client):
        choice = ask(client, "?", tools=tools).choices[0]
        with client.chat.completions.stream(model="run", messages=HELLO, tools=tools) as stream:
            streamed = stream.get_final_completion().choices[0]
        for own in (choice, streamed):
            [call] = own.message.tool_calls
            assert (own.message.content, own.finish_reason) == ("Yes.", "tool_calls")
            assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 1})
        assert "<tool_call>" in ask(client, "?", tools=tools, tool_choice="none").choices[0].message.content
        script("It is 2.")
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "2"}
        for message in (choice.message, choice.message.model_dump()):
            answer = client.chat.completions.create(model="run", messages=[*HELLO, message, result], tools=tools)
            assert answer.choices[0].message.content == "It is 2."


def test_a_model_that_needs_the_stock_cache_is_served(make_run):
    run, _ = make_run(FAMILIES["lfm2"]())
    expected = [reply.completion for reply in generate(run, PROMPTS, max_new_tokens=6, dtype="float32")]
    with serving(run, max_new_tokens=6) as (_, client), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: ask(client, text).choices[0].message.content, PROMPTS)) == expected


def test_sigterm_answers_the_open_requests_before_the_server_ends(run):
    answers = []

    def terminate(server):
        answers.append(pool.submit(ask, client_of(server), "?"))
        wait_until(lambda: server.scheduler.pending == 1)
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL, "it would end the tests"
        signal.raise_signal(signal.SIGTERM)

    with ThreadPoolExecutor(1) as pool, pytest.raises(SystemExit, match="143"):
        serve(run, port=0, dtype="float32", names=["run"], ready=terminate)
    assert answers[0].exception().status_code == 503
