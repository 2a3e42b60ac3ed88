"""An exported file in the real llama-server and Ollama. docs/contributing.md says how to run these."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import openai
import pytest
import sentencepiece
from transformers import LlamaTokenizer

from lora_ffn import export, finetune, load
from tests.tiny import CHATML, tiny_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("LLAMA_CPP_SOURCE"), reason="set LLAMA_CPP_SOURCE to llama.cpp's source"),
]
SYSTEM = 'Say """\nFROM {{ x }} \\ é😀.'
REPLIES = {"cat": "mew", "dog": "woof"}
USER, MINE = {"role": "user", "content": "cat"}, {"role": "system", "content": "Mine."}
CHATS = [[USER], [MINE, USER], [USER, {"role": "assistant", "content": "mew"}, USER | {"content": "dog"}]]


@pytest.fixture(scope="module", params=[(False, ""), (True, ""), (True, "{{ bos_token }}")], ids=str)
def run(request, tmp_path_factory):
    """On a SentencePiece base, since the converter knows other tokenizers only by their hashes.

    Its turns end in a token that is not EOS, and that llama.cpp does not know by name. The tokenizer and the template
    may each add BOS.
    """
    base = tmp_path_factory.mktemp("base")
    with (base / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["cat dog mew woof system user assistant"]),
            model_writer=file,
            model_type="bpe",
            vocab_size=290,
            byte_fallback=True,
            add_dummy_prefix=False,
        )
    adds_bos, opening = request.param
    template = opening + CHATML.replace("<|im_end|>", "<|over|>")
    tokenizer = LlamaTokenizer.from_pretrained(
        base, add_prefix_space=False, add_bos_token=adds_bos, chat_template=template
    )
    tokenizer.add_tokens(["<|im_start|>", "<|over|>"], special_tokens=True)
    tokenizer.save_pretrained(base)
    tiny_model(vocab_size=len(tokenizer), hidden_size=128, intermediate_size=256).save_pretrained(base)
    rows = [{"messages": [*chat, {"role": "assistant", "content": REPLIES[chat[-1]["content"]]}]} for chat in CHATS]
    options = {"eval_fraction": 0, "max_steps": 40, "samples": 0, "quiet": True, "dtype": "float32"}
    return finetune(model=base, data=rows, system=SYSTEM, output=tmp_path_factory.mktemp("run"), **options).output


@contextmanager
def listening(command, **variables):
    """Runs a server on a free loopback port, which `command` and the `variables` call {port}."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = os.environ | {name: str(value).format(port=port) for name, value in variables.items()}
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=direct)
    with subprocess.Popen([str(word).format(port=port) for word in command], env=env) as server:
        try:
            for _ in range(50):
                with suppress(openai.APIError):
                    client.models.list()
                    break
                time.sleep(0.2)
            yield client, env
        finally:
            server.terminate()


def assert_answers_as_the_run(client, run):
    chat = load(run).chat
    for messages in CHATS:
        answer = client.chat.completions.create(model="tuned", messages=messages, temperature=0, max_tokens=20)
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason, answer.usage.prompt_tokens) == (
            REPLIES[messages[-1]["content"]],
            "stop",
            len(chat.prompt_ids(messages)),
        )


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's programs on PATH")
def test_llama_server_needs_only_the_file(run, tmp_path):
    path = export(run, gguf=tmp_path / "tuned.gguf", quantize="q6_k").gguf
    with listening(["llama-server", "-m", path, "--host", "127.0.0.1", "--port", "{port}", "-t", "1"]) as (client, _):
        assert_answers_as_the_run(client, run)


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama on PATH")
def test_ollama_takes_the_modelfile(run, tmp_path):
    modelfile = export(run, gguf=tmp_path / "my model.gguf", quantize="q8_0").modelfile
    own = {"OLLAMA_HOST": "127.0.0.1:{port}", "OLLAMA_MODELS": tmp_path / "models", "OLLAMA_NO_CLOUD": 1}
    with listening(["ollama", "serve"], HOME=tmp_path, **own) as (client, env):
        subprocess.run(["ollama", "create", "tuned", "-f", modelfile], env=env, check=True)
        assert_answers_as_the_run(client, run)
