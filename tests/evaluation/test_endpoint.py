import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lora_ffn import LoraFfnError, evaluate
from lora_ffn.cli import main
from tests.serving.support import serving

ROWS = [{"prompt": "one", "completion": {"name": "A", "n": 1}}, {"prompt": "two", "completion": {"name": "B", "n": 2}}]


def reply(finish_reason="stop", **message):
    return 200, {"choices": [{"message": {"role": "assistant", **message}, "finish_reason": finish_reason}]}


@contextmanager
def stand_in(answer):
    """A loopback server that gives `answer(body)`'s status and JSON. Yields its URL, and each request's parts."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            seen.append((self.path, self.headers, body))
            status, content = answer(body)
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def test_a_run_is_compared_with_its_endpoint_and_changed_replies_are_counted(run, rows, tiny_folder, capsys):
    options = {"data": rows[:6], "dtype": "float32", "metrics": ["loss", "exact_match"]}
    with serving(run, tiny_folder, names=["same", "base"]) as (server, _):
        same = evaluate(run, endpoint=server.url, endpoint_model="same", **options)
        other = evaluate(run, endpoint=server.url, endpoint_model="base", **options)
        with pytest.raises(SystemExit):
            main(["eval", str(run), "--endpoint", server.url])
    assert "--endpoint-model. It lists: same, base." in capsys.readouterr().err
    assert (same.totals["same (endpoint)"]["exact_match"], same.changed_replies) == (1, {"same (endpoint)": 0})
    assert other.summary()["changes"]["base (endpoint)"]["exact_match"] == -1
    assert "base (endpoint) changes 6 of 6 replies." in str(other)


def test_an_endpoint_alone_is_scored_by_field_and_gets_only_its_own_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "private")
    monkeypatch.setenv("OPENAI_ORG_ID", "private")
    with stand_in(lambda _: reply("length", content='{"name": "A", "n": 3}')) as (url, seen):
        result = evaluate(endpoint=url, endpoint_model="m", data=ROWS, system="As JSON.")
        monkeypatch.setenv("LORA_FFN_ENDPOINT_KEY", "key")
        evaluate(endpoint=url, endpoint_model="m", data=ROWS[:1])
    assert (result.totals["field/name"], result.totals["field/n"], result.summary()["cut_off"]) == (0.5, 0, 2)
    path, headers, body = seen[0]
    assert (path, body["temperature"], body["messages"][0]["content"]) == ("/v1/chat/completions", 0, "As JSON.")
    assert "private" not in str(headers) and seen[-1][1]["authorization"] == "Bearer key"


def test_tool_calls_go_both_ways_in_the_apis_form():
    call = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    result = {"role": "tool", "tool_call_id": "call00001", "content": "2"}
    chat = [{"role": "user", "content": "Add."}, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    data = [{"messages": [*chat, {"role": "assistant", "content": "It is 2."}], "tools": tools}]

    def answer(body):
        if "max_tokens" in body:
            return 400, {"error": {"message": "Use max_completion_tokens.", "param": "max_tokens"}}
        return reply(content="It is 2.") if body["messages"][1:] else reply(content=None, tool_calls=[call])

    with stand_in(answer) as (url, seen):
        assert evaluate(endpoint=url, endpoint_model="m", data=data, metrics="exact_match").totals == {"exact_match": 1}
    assert (chat, tools) in [(body["messages"], body["tools"]) for _, _, body in seen]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, {"error": {"message": "No.\x1b[2J"}}), r"401: No.\\x1b\[2J Set LORA_FFN_ENDPOINT_KEY"),
        ((307, {}), "answered 307"),
        ((200, {"choices": []}), "does not answer as the OpenAI API"),
        ((200, "<html>"), "does not answer as the OpenAI API"),
    ],
)
def test_a_bad_answer_is_an_error_and_never_a_score(answer, message):
    with stand_in(lambda _: answer) as (url, seen), pytest.raises(LoraFfnError, match=message):
        evaluate(endpoint=url, endpoint_model="m", data=ROWS[:1])
    assert len(seen) == 1


def test_what_an_endpoint_cannot_do_is_refused_before_any_request():
    with stand_in(None) as (url, seen):
        for options, message in [
            ({"metrics": "loss"}, "no loss"),
            ({"reward": "exact_match"}, "cannot score an --endpoint"),
            ({"endpoint": url.removeprefix("http://")}, "base URL"),
            ({"endpoint": url.replace("//", "//me:secret@")}, "not in the URL"),
            ({"endpoint": None}, "needs --endpoint"),
        ]:
            with pytest.raises(LoraFfnError, match=message):
                evaluate(data=ROWS, **{"endpoint": url, "endpoint_model": "m"} | options)
    assert not seen
