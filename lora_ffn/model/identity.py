"""Tell whether some weights are those that a run was trained on.

A run records three hashes of its base. `checkpoint` covers every value in the files, so it holds however they are
loaded. `values` covers the model as it was in memory, which a caller may have changed, and compares only with the same
class in the same dtype. `fingerprint` covers the start of each weight: it serves where neither of those compares, and
older runs have no other.
"""

import hashlib
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from xxhash import xxh3_128

from lora_ffn.config.model import ModelOptions
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.files import FETCH_AGAIN, Checkpoint, weight_files
from lora_ffn.model.layout import bare_model, is_adapters
from lora_ffn.model.load import float32_modules, quantization_of
from lora_ffn.runs.record import RunRecord, is_run, read_run
from lora_ffn.storage import reading

FIRST_VALUES = 64
_CHUNK = 2**18  # values converted at a time, few enough to stay in the processor's cache
# Saving again may change what stands in front of a layer's number, or of a module's name.
_NAME_END = re.compile(r"(?<![^.])\d+\..*|[^.]+(\.[^.]+)?$")

Identity = Mapping[str, Any]


def identify(model: Any, base: ModelOptions, in_memory: bool, whole: Any = None) -> Identity:
    """What a run records of its base. `in_memory`: the caller loaded it. `whole`: the class that the keys fit."""
    return {
        "fingerprint": fingerprint(first_values(model)),
        "checkpoint": checkpoint_hash(base.model, base.revision),
        "values": _values_hash(model),
        "class": type(bare_model(model)).__name__,
        "in_memory": in_memory,
        "architecture": None if model.is_custom_code() else type(whole or model).__name__,
    }


def checkpoint_hash(name: str, revision: str | None) -> str | None:
    """The same however equal values are sharded or stored. None if the files are not on this machine."""
    files = weight_files(name, revision)
    return _hash(tensor for path in files for tensor in _stored(path)) if files else None


def _stored(path: Path) -> Iterator[tuple[str, Tensor]]:
    if path.suffix == ".safetensors":
        checkpoint = Checkpoint([path])
        return ((key, checkpoint[key]) for key in checkpoint.files)
    with reading(path, FETCH_AGAIN):
        return iter(torch.load(path, "cpu", weights_only=True).items())


def _values_hash(model: Any) -> str | None:
    """None for quantised weights, whose packing differs by device."""
    bare = bare_model(model)
    return None if quantization_of(bare) else f"{bare.dtype} {_hash(_base_weights(bare))}"


def _hash(tensors: Iterable[tuple[str, Tensor]]) -> str:
    hashes = []
    for name, tensor in tensors:
        content = xxh3_128()
        for chunk in tensor.detach().cpu().flatten().split(_CHUNK):
            content.update(chunk.float().numpy())
        hashes.append((next(_NAME_END.finditer(name))[0], content.hexdigest()))
    others = {content for name, content in hashes if name != "lm_head.weight"}
    # A tied head may be stored or left out.
    kept = [(name, content) for name, content in hashes if name != "lm_head.weight" or content not in others]
    return xxh3_128(repr(sorted(kept)).encode()).hexdigest()


def _base_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, weight in bare_model(model).named_parameters():
        if weight.is_floating_point() and not (weight.is_meta or hasattr(weight, "quant_state") or is_adapters(name)):
            yield name.replace(".token_adapter", "").replace(".base_layer", ""), weight


def start_of(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:FIRST_VALUES].to("cpu", copy=True)


def first_values(model: nn.Module) -> dict[str, Tensor]:
    """The start of every base weight, by its name in the bare model. 4-bit packing differs by device, so not those."""
    return {name: start_of(weight) for name, weight in _base_weights(model)}


def fingerprint(values: Mapping[str, Tensor]) -> str:
    """A hash of `first_values`."""
    return hashlib.sha256(b"".join(values[name].float().numpy().tobytes() for name in sorted(values))).hexdigest()[:16]


def has_changed(then: Identity, now: Identity) -> bool:
    """Whether two records of a base that was loaded with the same settings are of different weights."""
    verdict = _verdict(then, now)
    return now.get("fingerprint") not in (None, then["fingerprint"]) if verdict is None else verdict


def _verdict(then: Identity, now: Identity) -> bool | None:
    """Whether the weights differ, or None if the full hashes cannot say."""
    in_memory = then.get("in_memory") or now.get("in_memory")
    if in_memory and then.get("values") and now.get("values") and then["class"] == now["class"]:
        (dtype, values), (dtype_now, values_now) = then["values"].split(), now["values"].split()
        if values == values_now or dtype == dtype_now:
            return values != values_now
    if then.get("checkpoint") and now.get("checkpoint"):
        if then["checkpoint"] != now["checkpoint"]:
            return True
        return None if in_memory else False
    return None


def check_weights(
    folder: str,
    record: RunRecord,
    model: Any,
    base: ModelOptions | None,
    named: bool,
    stored: Mapping[str, Tensor] | None = None,
) -> None:
    """An adapter on other weights gives other answers, so that takes a caller who has `named` those weights."""
    if _is_another_base(record, model, base, stored):
        problem = f"The weights of {model.name_or_path or 'this model'} are not those that {folder} was trained on."
        if not named:
            raise LoraFfnError(f"{problem} Pass the original as --model, or this one to use it anyway.")
        logging.getLogger(__name__).warning(problem)


def _is_another_base(
    record: RunRecord, model: Any, base: ModelOptions | None, stored: Mapping[str, Tensor] | None
) -> bool:
    """Whether `model`, loaded from `base` or else by the caller, differs from the run's base.

    For a `model` on the meta device, `stored` are the first values as the checkpoint's files hold them, if known.
    """
    then, bare = record.base, bare_model(model)
    has_weights = bare.device.type != "meta"
    now: dict[str, Any] = {"class": type(bare).__name__, "in_memory": base is None}
    if then.get("checkpoint"):
        name = base.model if base else bare.name_or_path
        revision = base.revision if base else then["revision"] if name == then["name"] else None
        now["checkpoint"] = checkpoint_hash(name, revision)
    if then.get("values") and has_weights and (base is None or then["in_memory"]):
        now["values"] = _values_hash(bare)
    if (verdict := _verdict(then, now)) is not None:
        return verdict
    comparable = (has_weights or stored is not None) and then.get("class") in (None, now["class"])
    return comparable and _starts_differ(record, bare, stored)


def check_init_adapter(folder: str | None, model: Any, base: ModelOptions | None = None) -> None:
    """Report a run to continue that was trained on other weights. A stock PEFT adapter does not record them."""
    if folder and is_run(folder):
        check_weights(folder, read_run(folder), model, base, named=base is None or "model" in base.model_fields_set)


def _starts_differ(record: RunRecord, model: Any, stored: Mapping[str, Tensor] | None) -> bool:
    """By the fingerprint. False where rounding or quantisation could explain a difference."""
    trained = getattr(torch, record.settings["dtype"])
    same_dtype = stored is None and model.dtype == trained
    # Weights that were never rounded give the run's by rounding, unless the family keeps some of them in float32.
    unrounded = stored is not None or model.dtype == torch.float32
    mixed = trained != torch.float32 and float32_modules(model, strict=False)
    same_packing = bool(quantization_of(model)) == bool(record.settings.get("quantize"))
    if not (record.base.get("fingerprint") and same_packing and (same_dtype or (unrounded and not mixed))):
        return False

    values = first_values(model) if stored is None else stored
    values = values if same_dtype else {name: value.to(trained) for name, value in values.items()}
    # A caller may have trained on a model that they loaded in 4 bits other than NF4, which the settings do not show.
    packed = {
        f"{name.replace('.base_layer', '')}.weight"
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not model.get_output_embeddings()
    }
    unpacked = {name: value for name, value in values.items() if name not in packed}
    return record.base["fingerprint"] not in (fingerprint(values), fingerprint(unpacked))
