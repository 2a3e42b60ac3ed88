"""Fold an adapter into its base's weights, one tensor at a time."""

import json
import logging
import math
import shutil
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key, revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from lora_ffn.config.inference import MergeConfig
from lora_ffn.config.model import ModelOptions
from lora_ffn.errors import LoraFfnError
from lora_ffn.exports.changes import adapter_changes
from lora_ffn.exports.checkpoint import base_file, fetch_checkpoint
from lora_ffn.loading.adapters import resize_for
from lora_ffn.loading.arguments import resolve_args
from lora_ffn.loading.target import FORMAT_FILE, adapter_tokenizer, check_base, find_adapter, names_base, stop_ids
from lora_ffn.model.files import Checkpoint
from lora_ffn.model.identity import check_weights, start_of
from lora_ffn.model.load import empty_model, float32_modules, load_config
from lora_ffn.model.tokenizer_files import TOKENIZER_FILES, write_tokenizer
from lora_ffn.runs.integrity import read_adapter_files
from lora_ffn.runs.record import RunRecord
from lora_ffn.storage import check_empty, check_writable, new_folder, write_json

# The loss is about quadratic in the weights near its minimum, so an error of 10% of the update costs 1% of the gain.
MAX_ERROR = 0.1
_SHARDS = 8
_SHARD_BYTES = (2**25, 2**31)
_COPIED = ("LICENSE", "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Merged:
    output: Path
    dtype: str
    matrices: int
    """The tensors that the adapter changed."""
    error: float
    """‖saved − (W + ΔW)‖ / ‖ΔW‖ over those tensors, as read back from the folder."""
    bytes: int


def merge(run: str | Path | MergeConfig, output: str | Path | None = None, **options: Any) -> Merged:
    """Write a run or a PEFT adapter as a standalone transformers folder. `options` are the fields of `MergeConfig`."""
    config, _ = resolve_args(MergeConfig, run, options | ({} if output is None else {"output": output}))
    check_empty(destination := Path(config.output))
    check_writable(destination)
    record, base = find_adapter(config.target, config)
    check_base(base, config.target)
    with new_folder(destination, last="config.json") as folder:
        write_settings(config.target, record, base, folder)
        merged = write_weights(config.target, record, base, folder, names_base(config), config.dtype)
    return replace(merged, output=destination)


def write_weights(
    adapter: str, record: RunRecord | None, base: ModelOptions, folder: Path, base_named: bool, dtype: str = "auto"
) -> Merged:
    """Into a folder that has its settings, whose config.json is brought into line."""
    weights = _Weights(adapter, base)
    if record:
        check_weights(adapter, record, weights.model, base, base_named, weights.first_values())
    if dtype == "auto":
        dtype = record.settings["dtype"] if record else str(load_config(base).dtype).removeprefix("torch.")
        if dtype not in ("bfloat16", "float16") or not weights.error_in(dtype) <= MAX_ERROR:
            dtype = "float32"
    size = _write_shards(weights, getattr(torch, dtype), folder)
    error = weights.error_in(Checkpoint(folder.glob("*.safetensors")))
    if not math.isfinite(error):
        raise LoraFfnError(f"The merged weights are not finite in {dtype}. Check the run, or pass --dtype float32.")
    _describe_weights(folder / "config.json", weights, dtype)
    if record and record.settings.get("quantize"):
        log.warning(
            "The run was trained on quantised weights and merged into the unquantised ones. Score it with eval."
        )
    if error > MAX_ERROR:
        log.warning(
            "Rounding to %s changed the adapter's update by %.0f%%. --dtype float32 keeps it.", dtype, 100 * error
        )
    return Merged(folder, dtype, len(weights.adapted) + len(weights.replaced), error, size)


def stored_first_values(run: str, base: ModelOptions) -> dict[str, Tensor] | None:
    """The start of each weight in the base's files, or None if merging cannot read them."""
    try:
        return _Weights(run, base).first_values()
    except LoraFfnError:
        return None


class _Weights:
    """The base's tensors under the checkpoint's own names, which may differ from the model's."""

    def __init__(self, run: str, base: ModelOptions) -> None:
        self.model = empty_model(base)
        if getattr(self.model.config, "quantization_config", None):
            raise LoraFfnError(
                f"{base.model} is stored quantised, which would round the update away. "
                "Pass its unquantised checkpoint as --model."
            )
        self.checkpoint = fetch_checkpoint(base)
        transforms = get_model_conversion_mapping(self.model)
        self.renamings = [step for step in transforms if not isinstance(step, WeightConverter)]
        converters = [step for step in transforms if isinstance(step, WeightConverter)]
        state = self.model.state_dict()
        places: dict[str, tuple[str, bool]] = {}  # key -> its parameter, and whether it is only a piece of that
        for key in self.checkpoint.files:
            name, pattern = rename_source_key(key, self.renamings, converters, self.model.base_model_prefix, state)
            places[key] = (key, False) if name not in state and key in state else (name, pattern is not None)
        self.whole = {name: key for key, (name, in_pieces) in places.items() if not in_pieces}
        """The key that holds a parameter as it is."""
        changes = adapter_changes(run, base, self._stored)
        self.layers, self.untied = changes.layers, changes.untied
        self.adapted = {key: place for key, place in places.items() if place[0] in self.layers}
        if missing := self.layers.keys() - {name for name, _ in self.adapted.values()}:
            raise self._unsupported(min(missing))
        self.replaced = {
            self.whole.get(name, name): (name, value)
            for name, value in changes.values.items()
            if self.untied or (name in self.whole and not torch.equal(value, self._stored(name).float()))
        }

    def _stored(self, name: str) -> Tensor:
        """A checkpoint holds tied weights under only one of their names."""
        state = self.model.state_dict(keep_vars=True)
        for twin in (name, *(other for other, value in state.items() if value is state[name])):
            if twin in self.whole:
                return self.checkpoint[self.whole[twin]]
        raise self._unsupported(name)

    def first_values(self) -> dict[str, Tensor] | None:
        """Those of every parameter, or None if the model puts some together from pieces."""
        names = [name for name, _ in self.model.named_parameters()]
        if not self.whole.keys() >= set(names):
            return None
        return {name: start_of(self.checkpoint[self.whole[name]]) for name in names}

    def changed(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each adapted key, with W and W + ΔW in float32."""
        for key, (name, value) in self.replaced.items():
            weight = self._stored(name).float()[: len(value)]
            yield key, torch.cat([weight, value[len(weight) :]]), value
        parameter = self.adapted.__getitem__
        for (name, in_pieces), keys in groupby(sorted(self.adapted, key=parameter), parameter):
            layer, pieces = self.layers[name], {}
            if in_pieces:  # such as experts, which the model stacks and the checkpoint holds one by one
                if any(layer.use_dora.values()):
                    raise self._unsupported(name)
                update = {name: _merged(layer, torch.zeros(self.model.get_parameter(name).shape))}
                pieces = {self._renamed(k): v for k, v in revert_weight_conversion(self.model, update).items()}
            for key in keys:
                weight = self.checkpoint[key].float()
                like = pieces.get(self._renamed(key)) if in_pieces else self.model.get_parameter(name)
                if like is None or like.shape != weight.shape:
                    raise self._unsupported(name)
                yield key, weight, weight + like if in_pieces else _merged(layer, weight.clone())

    def _unchanged(self) -> list[str]:
        return [key for key in self.checkpoint.files if key not in self.adapted and key not in self.replaced]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from ((key, self.checkpoint[key].clone()) for key in self._unchanged())
        yield from ((key, merged) for key, _, merged in self.changed())

    def counts(self) -> dict[str, int]:
        """The number of values in each of `tensors`, in their order."""
        shapes = self.checkpoint.shapes | {key: value.shape for key, (_, value) in self.replaced.items()}
        order = [*self._unchanged(), *self.replaced, *sorted(self.adapted, key=self.adapted.__getitem__)]
        return {key: shapes[key].numel() for key in order}

    def error_in(self, saved: str | Checkpoint) -> float:
        """The update's relative error in a merged checkpoint, or after rounding to the named dtype."""
        error = update = 0.0
        for key, weight, exact in self.changed():
            stored = exact.to(getattr(torch, saved)) if isinstance(saved, str) else saved[key]
            error += float((stored - exact).square_().sum())
            update += float((exact - weight).square_().sum())
        return math.sqrt(error / update) if update else 0.0

    def _renamed(self, key: str) -> str:
        return rename_source_key(key, self.renamings, [])[0]

    def _unsupported(self, name: str) -> LoraFfnError:
        return LoraFfnError(
            f"Cannot merge {name}: the checkpoint lacks it, or stores it in a layout that the update cannot be added "
            "to. Serve the run as an adapter, or merge in memory with PEFT's merge_and_unload."
        )


@torch.no_grad()
def _merged(layer: Any, weight: Tensor) -> Tensor:
    """PEFT's own merge, which knows rsLoRA, DoRA, Conv1D and experts, on a weight that is lent to its layer."""
    owner, name = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
    empty = getattr(owner, name)
    setattr(owner, name, nn.Parameter(weight, requires_grad=False))
    layer.merge()
    merged = getattr(owner, name).data
    layer.merged_adapters.clear()
    layer._caches.clear()
    setattr(owner, name, empty)
    return merged


def _write_shards(weights: _Weights, dtype: torch.dtype, folder: Path) -> int:
    sizes = {key: count * dtype.itemsize for key, count in weights.counts().items()}
    expected = sum(sizes.values())
    if expected > (free := shutil.disk_usage(folder).free):
        raise LoraFfnError(
            f"The merged model takes {expected / 1e9:.1f} GB, and the output's disk has {free / 1e9:.1f} GB free."
        )
    limit = min(max(expected // _SHARDS, _SHARD_BYTES[0]), _SHARD_BYTES[1])
    keep_float32 = float32_modules(weights.model, strict=True)
    plan = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=limit
    )
    files, total = plan.tensor_to_filename, 0
    held: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in weights.tensors():
        if tensor.is_floating_point() and not any(name in key for name in keep_float32):
            tensor = tensor.to(dtype)
        total += tensor.nbytes
        held[files[key]][key] = tensor.contiguous()
        if key == plan.filename_to_tensors[files[key]][-1]:
            save_file(held.pop(files[key]), folder / files[key], {"format": "pt"})
    if plan.is_sharded:
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})
    return total


def write_settings(adapter: str, record: RunRecord | None, base: ModelOptions, folder: Path) -> None:
    """All of a merged folder but its weights."""
    for name in _COPIED:
        if path := base_file(base, name):
            shutil.copyfile(path, folder / name)
    if record:
        write_json(folder / FORMAT_FILE, record.format)
    for name in TOKENIZER_FILES:
        base_file(base, name)  # downloads those that loading the tokenizer does not need
    tokenizer = adapter_tokenizer(adapter, base)
    write_tokenizer(folder, tokenizer, stop_ids(record, tokenizer), base.model, base.revision)

    # The base's own file, so that its RoPE settings stay in the form that other programs already read.
    source = base_file(base, "config.json")
    assert source is not None
    config = json.loads(source.read_bytes())
    config.pop("_name_or_path", None)
    model = empty_model(base)
    if model.is_custom_code():
        custom_object_save(model, folder)
    else:
        config.pop("auto_map", None)  # code that the folder neither has nor needs
    resize_for(model, *read_adapter_files(adapter))
    for section in _text_sections(config):
        if "vocab_size" in section:
            section["vocab_size"] = model.config.get_text_config().vocab_size
    write_json(folder / "config.json", config)


def _text_sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [config, config.get("text_config") or {}]


def _describe_weights(path: Path, weights: _Weights, dtype: str) -> None:
    config = json.loads(path.read_bytes()) | {"dtype": dtype}
    for section in (config, *config.values()):
        if isinstance(section, dict):
            section.update(dict.fromkeys(section.keys() & {"dtype", "torch_dtype"}, dtype))
    if weights.untied:
        for section in _text_sections(config):
            section["tie_word_embeddings"] = False
    write_json(path, config)
