import sys
from unittest.mock import Mock, patch

import pytest
from transformers import AutoModelForCausalLM

from lora_ffn import LoraFfnError, evaluate, finetune, merge
from lora_ffn.model.nf4 import import_bitsandbytes
from tests.tiny import tiny_tokenizer

DATA = [{"prompt": "cat", "completion": "mew"}]
# What bitsandbytes does when it is imported on a CPU with AVX-512 bf16.
FETCHING = """
import logging
try:
    from kernels import get_kernel
    fetched = True
except Exception:
    logging.getLogger("bitsandbytes.backends.cpu.ops").warning("Install kernels.")
    fetched = False
"""


def test_an_offloaded_model_is_refused_with_the_fix(tiny_folder, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = AutoModelForCausalLM.from_pretrained(
        tiny_folder, device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path / "offload"
    )
    for use in (
        lambda: finetune(model=model, data=DATA, output=tmp_path / "run"),
        lambda: evaluate(model=model, tokenizer=tiny_tokenizer(), data=DATA),
    ):
        with pytest.raises(LoraFfnError, match=r"offloaded.*device_map"):
            use()


def test_bitsandbytes_fetches_no_kernel_and_gives_no_advice(tmp_path, monkeypatch, caplog):
    (tmp_path / "bitsandbytes.py").write_text(FETCHING)
    monkeypatch.syspath_prepend(tmp_path)
    with patch.dict(sys.modules, kernels=(kernels := Mock())):
        sys.modules.pop("bitsandbytes", None)
        import_bitsandbytes()
        assert not sys.modules["bitsandbytes"].fetched
        assert sys.modules["kernels"] is kernels
    assert not caplog.text


def test_bitsandbytes_is_not_imported_for_unquantised_weights(tiny_folder, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("bitsandbytes", "peft.tuners.lora.bnb"))]:
        monkeypatch.delitem(sys.modules, name)
    run = finetune(
        model=tiny_folder, data=DATA, output=tmp_path / "run", max_steps=1, eval_fraction=0, dora=True, quiet=True
    )
    evaluate(run.output, data=DATA)
    merge(run.output, tmp_path / "merged")
    assert "bitsandbytes" not in sys.modules
