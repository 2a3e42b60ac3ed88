import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import openai

from lora_ffn import serve


def client_of(server, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=server.url, api_key=key, max_retries=0, http_client=direct)


@contextmanager
def serving(*runs, **options):
    """A server on a free loopback port, and the real client for it."""
    ready = Future()
    with ThreadPoolExecutor(1) as pool:
        task = pool.submit(serve, *runs, port=0, dtype="float32", ready=ready.set_result, **options)
        task.add_done_callback(lambda _: ready.done() or ready.set_exception(task.exception()))
        server = ready.result()
        try:
            with client_of(server, options.get("api_key", "none")) as client:
                yield server, client
        finally:
            server.stop()
        task.result()


def ask(client, text, model="run", **options):
    return client.chat.completions.create(model=model, messages=[{"role": "user", "content": text}], **options)


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.005)
    raise TimeoutError
