import os
import random
import signal
import threading
import time
from functools import partial
from itertools import count

import pytest

from lora_ffn import finetune
from lora_ffn.training import checkpoints
from lora_ffn.training import finetune as module
from lora_ffn.training.checkpoints import read_checkpoint, saved_steps
from lora_ffn.training.stopping import Interrupted
from tests.tiny import tiny_model, tiny_tokenizer
from tests.training.support import assert_identical, log_of, start, train_in_child, wait


@pytest.mark.parametrize(("number", "completed"), [(signal.SIGINT, 4), (signal.SIGTERM, 8)])
def test_a_signal_abandons_the_step_and_saves_the_one_before(train, unbroken, tmp_path, number, completed):
    """SIGINT arrives in step 5's forward pass, and SIGTERM in the evaluation that follows the last update."""
    model, handler, done = tiny_model(), signal.getsignal(number), []

    def interrupt(embedding, _):
        if len(done) == completed and embedding.training == (number == signal.SIGINT):
            signal.raise_signal(number)

    hook = model.get_input_embeddings().register_forward_pre_hook(interrupt)
    with pytest.raises(Interrupted, match=f"Step {completed} is saved.*--resume"):
        train(model=model, tokenizer=tiny_tokenizer(), on_step=done.append)
    assert saved_steps(tmp_path / "run") == [completed] == [len(log_of(tmp_path / "run"))]
    assert signal.getsignal(number) == handler
    hook.remove()
    assert_identical(train(model=model, tokenizer=tiny_tokenizer(), resume=True).output, unbroken)


def kill_soon(delay, wait_from, options):
    """SIGKILL this process `delay` seconds after it begins to write. From a late step on, it waits for that."""
    options["on_step"] = lambda step: time.sleep(60 * (step.step >= wait_from))
    begin_run = module.begin_run

    def begin_and_die(*arguments):
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        begin_run(*arguments)

    module.begin_run = begin_and_die


@pytest.mark.parametrize("kills", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_a_run_killed_at_random_moments_ends_like_an_unbroken_one(options, tmp_path, kills):
    options = options | {"max_steps": 6 * kills, "save_every": 1, "eval_every": 2, "dropout": 0.1, "resume": True}
    times = []
    finetune(**options, output=tmp_path / "unbroken", quiet=True, on_step=lambda _: times.append(time.monotonic()))
    step_and_save = min(after - before for before, after in zip(times, times[2:], strict=False)) / 2
    folder, draw = tmp_path / "killed", random.Random(0)
    options["output"] = folder

    for _ in range(kills):
        prepare = partial(kill_soon, draw.uniform(0, 5 * step_and_save), 5 * kills - 1)
        assert wait(start(train_in_child, options, prepare=prepare)) == [-signal.SIGKILL]
        for step in saved_steps(folder):
            assert len(read_checkpoint(folder / f"checkpoints/step-{step}").log) == step
    assert_identical(finetune(**options, quiet=True).output, tmp_path / "unbroken")


def kill_inside_the_third_save(options):
    save, saves = checkpoints.save, count(1)
    checkpoints.save = lambda *a: os.kill(os.getpid(), signal.SIGKILL) if next(saves) == 3 else save(*a)


def test_a_kill_inside_a_save_leaves_the_checkpoint_before_it(options, train, unbroken, tmp_path):
    options = options | {"output": tmp_path / "run", "save_every": 2, "keep_checkpoints": 1}
    assert wait(start(train_in_child, options, prepare=kill_inside_the_third_save)) == [-signal.SIGKILL]
    assert saved_steps(tmp_path / "run") == [4]
    assert_identical(train(resume=True).output, unbroken)
