"""From options to a trainer: first all that can be checked without weights, then the model and its adapters."""

from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from peft import PeftModel
from transformers import PreTrainedModel

from lora_ffn import __version__
from lora_ffn.adapters.attach import adapted
from lora_ffn.adapters.names import whole_model
from lora_ffn.adapters.plan import AdapterPlan, plan_adapters
from lora_ffn.adapters.saved import adapter_fingerprint
from lora_ffn.adapters.token_rows import tokens_of, trained_rows
from lora_ffn.config.base import flag
from lora_ffn.config.train import TrainConfig
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.chat.vocabulary import Vocabulary
from lora_ffn.data.corpus import Corpus
from lora_ffn.data.example import Example
from lora_ffn.data.prepare import PreparedData, prepare
from lora_ffn.distributed.world import World
from lora_ffn.engine.memory import Adapters, check_fits
from lora_ffn.errors import LoraFfnError
from lora_ffn.loading.arguments import Given
from lora_ffn.loading.base import load_base_model
from lora_ffn.loading.target import adapter_tokenizer
from lora_ffn.model import identity
from lora_ffn.model.files import local_folder
from lora_ffn.model.hardware import seeded
from lora_ffn.model.load import (
    context_length,
    empty_model,
    load_tokenizer,
    quantization,
    quantization_of,
    resolve_dtype,
)
from lora_ffn.model.tokens import SAMPLE, untrained_tokens, vocabulary_of
from lora_ffn.objectives import Objective
from lora_ffn.objectives.context import MakeWork
from lora_ffn.objectives.table import Entry, asked_rows, choose
from lora_ffn.optimizers import MakeOptimizer
from lora_ffn.outputs.inputs import data_files
from lora_ffn.runs.record import RunRecord
from lora_ffn.training.defaults import with_defaults
from lora_ffn.training.loop import Trainer, longest_row, seed_of
from lora_ffn.training.schedule import Schedule

LIBRARIES = ("torch", "transformers", "peft", "accelerate", "datasets", "tokenizers")
# Paths may differ between machines. What they hold is compared by fingerprint.
PLACES = ("model", "data", "eval_data", "system_file", "chat_template", "init_adapter", "output")


@dataclass(frozen=True)
class Job:
    """A run that has passed every check that needs no weights."""

    config: TrainConfig
    """With its objective, dtype, revision, sharding and template date resolved."""
    data: PreparedData
    plan: AdapterPlan
    world: World
    vocabulary: Vocabulary
    objective: Entry
    make_work: MakeWork
    in_memory: bool = False
    """The caller loaded the model."""
    whole: PreTrainedModel | None = None
    """The checkpoint's own class on the meta device, where only its text part is trained."""
    inputs: tuple[str, ...] = ()
    """The absolute paths of the files that the tokens came from."""
    reference: dict[str, str] | None = None
    """The path and fingerprint of the adapter that the objective measures against."""
    grown: bool = False
    """`vocabulary` is larger than the base's."""
    exact: bool = True
    """The dtype was chosen, so float32 may not give way to int8 products."""
    own_objective: Objective | None = None
    make_optimizer: MakeOptimizer | None = None

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.config, len(self.data.train))

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.data.tokenizer, self.data.format, self.vocabulary)

    def trainer(self, model: PeftModel, held_out: Corpus | None, first: Trainer | None = None) -> Trainer:
        shared = self.data.train, self.config, self.world, self.chat, self.make_work
        return Trainer(model, *shared, held_out, first, self.make_optimizer, exact=self.exact)

    def sample(self) -> Iterator[Example]:
        """Examples from all over the training rows."""
        corpus = self.data.train
        return (example for row in range(0, len(corpus), max(1, len(corpus) // SAMPLE)) for example in corpus[row])

    def record(self, trainer: Trainer | None = None, base: identity.Identity | None = None) -> RunRecord:
        """The run's record, without results. The trainer adds its engine's choices, and `base` its weights' hashes."""
        local = Path(self.config.model).expanduser()
        name = str(local.resolve()) if self.config.model and local.is_dir() else self.config.model
        facts = ("rank", "alpha", "matrices", "formula", "formula_with_numbers", "trainable", "stored")
        schedule, rules = self.schedule, {"own_objective": self.own_objective, "make_optimizer": self.make_optimizer}
        own = {kind: getattr(rule, "__name__", type(rule).__name__) if rule else None for kind, rule in rules.items()}
        adapter = {fact: getattr(self.plan, fact) for fact in (*facts, "total_parameters", "activation")}
        if trainer and (count := sum(rows.numel() for rows in trained_rows(trainer.model))):
            tokens = tokens_of(trainer.model.active_peft_config)
            adapter |= {name: adapter[name] + count for name in ("trainable", "stored")}
            adapter["tokens"] = [self.data.tokenizer.decode([token]) for token in tokens]
            adapter["token_parameters"] = count
            if self.grown:
                adapter["vocabulary"] = self.vocabulary.embedding
        return RunRecord(
            settings=self.config.model_dump() | own | (trainer.engine.options.model_dump() if trainer else {}),
            format=self.data.format.model_dump(),
            base={"name": name, "revision": self.config.revision, "fingerprint": None} | dict(base or {}),
            stop_ids=self.chat.stop_ids,
            adapter=adapter,
            versions={"lora-ffn": __version__} | {library: version(library) for library in LIBRARIES},
            data_fingerprint=self.data.fingerprint,
            inputs=list(self.inputs),
            schedule={"rows": schedule.row_count, "steps": schedule.steps, "warmup_steps": schedule.warmup_steps},
            left_out=self.data.left_out,
            unused_columns=self.data.unused_columns,
            row_kind=self.data.kind,
            reference=self.reference,
        )


def plan_job(
    config: TrainConfig,
    world: World,
    given: Given,
    *,
    fingerprints: Container[str] = (),
    check_memory: bool = True,
) -> Job:
    """Prepare the data and refuse whatever cannot work. `given.rows` may be `PreparedData`.

    `fingerprints` are those of the data in a run or a study that is resumed.
    """
    model, tokenizer, rows, eval_rows = given.model, given.tokenizer, given.rows, given.eval_rows
    structure = model or empty_model(config)
    plan = plan_adapters(structure, config)
    quantized = quantization(config, structure.config)
    shard = (config.shard or parse_flag_from_env("ACCELERATE_USE_FSDP")) and world.size > 1
    if shard and (quantized or model):
        raise LoraFfnError(
            "Sharding cannot split quantised weights. Choose either --quantize or --shard (an FSDP config)."
            if quantized
            else "Sharding would take your loaded model apart. Pass its name or folder instead."
        )
    dtype = model.get_input_embeddings().weight.dtype if model else resolve_dtype(config.dtype, world.device)
    held = quantization_of(model) if model else None
    if held in ("nf4", "int8"):
        config = config.replace(quantize=held)  # so that the run is later loaded as it was trained
    if model and config.quantize and not held:
        raise LoraFfnError("quantize cannot change a model that is loaded already. Pass its name or folder instead.")
    if model and config.dtype != "auto" and getattr(torch, config.dtype) != dtype:
        raise LoraFfnError(f"The loaded model is in {dtype}, not {config.dtype}. Convert it first, or omit dtype.")
    exact = model is not None or config.dtype != "auto"
    revision = config.revision if model else _commit(config)
    config = config.replace(dtype=str(dtype).removeprefix("torch."), revision=revision, shard=shard)

    data, vocabulary = rows, vocabulary_of(structure).holding(plan.tokens)
    if not isinstance(data, PreparedData):
        tokenizer = _tokenizer(config, plan) if tokenizer is None else tokenizer
        limit = context_length(structure.config)
        data = prepare(
            config,
            tokenizer,
            context_length=limit,
            vocabulary=vocabulary,
            rows=rows,
            eval_rows=eval_rows,
            fingerprints=fingerprints,
            kind=asked_rows(config, given),
        )
    config, objective = choose(config.replace(template_date=data.format.template_date), data.kind, given)
    lr_share = None if config.lr else objective.lr_shares.get(config.optimizer)
    config = with_defaults(config, plan, len(data.train), len(data.held_out or ()))
    if lr_share and config.lr:
        config = config.replace(lr=float(f"{config.lr * lr_share:.2g}"))
    if config.patience and not config.eval_every:
        raise LoraFfnError("--patience counts evaluations during training, so it needs --eval-every.")
    if config.eval_every and not data.held_out:
        raise LoraFfnError("--eval-every needs held-out rows. Pass --eval-data, or raise --eval-fraction.")
    if model is None and check_memory:
        longest = longest_row(data.train, data.held_out, config)
        shards = world.size if shard else 1
        adapters = Adapters(plan.targets, plan.stored, plan.dora, config.dropout > 0)
        check_fits(structure, adapters, longest, dtype, world.device, quantized=quantized, shards=shards)
    inputs = tuple(str(path.resolve()) for paths in data_files(config.model_dump()).values() for path in paths)
    start = config.init_adapter if objective.has_reference else None
    job = Job(
        config,
        data,
        plan,
        world,
        vocabulary.holding(data.tokens),
        objective,
        make_work=objective.bind(config, data, given),
        in_memory=model is not None,
        whole=whole_model(structure, config.model, revision),
        inputs=inputs,
        reference={"path": str(Path(start).resolve()), "fingerprint": adapter_fingerprint(start)} if start else None,
        grown=vocabulary.holding(data.tokens) != vocabulary_of(structure),
        exact=exact,
        own_objective=given.objective,
        make_optimizer=given.make_optimizer,
    )
    _ = job.chat.stop_ids  # refuses one that the model cannot write
    return job


def _tokenizer(config: TrainConfig, plan: AdapterPlan) -> Any:
    """An adapter with token rows brings its own, which has those tokens and the template that writes them."""
    if plan.tokens and config.init_adapter:
        return adapter_tokenizer(config.init_adapter, config)
    return load_tokenizer(config)


def load_base(job: Job) -> PreTrainedModel:
    """A model that will be sharded waits on the CPU, where its weights are mapped from their files."""
    return load_base_model(job.config, "cpu" if job.config.shard else job.world.device)


@contextmanager
def open_trainer(job: Job, base: PreTrainedModel) -> Iterator[tuple[Trainer, RunRecord]]:
    """A trainer at step 0 and its run's record. Unless it is sharded, `base` is left as it was found."""
    config, world = job.config, job.world
    tokens = job.data.tokens + untrained_tokens(base, job.data.tokenizer, job.sample(), job.plan.tokens)
    weights = identity.identify(base, config, job.in_memory, job.whole)
    _check_agreement(job, weights["values"] or weights["fingerprint"])
    identity.check_init_adapter(config.init_adapter, base, None if job.in_memory else config)
    with ExitStack() as stack:
        with seeded(world.device, seed_of(config.seed)):
            model = stack.enter_context(adapted(base, config, tokens))
        if config.shard:
            from lora_ffn.distributed.sharding import shard_base

            shard_base(model, world)
        trainer = job.trainer(model, job.data.held_out)
        yield trainer, job.record(trainer, weights)


def _check_agreement(job: Job, fingerprint: str) -> None:
    """Each process reads its own copy of the options, the data and the model, and the copies may differ."""
    own = {flag(name): value for name, value in job.config.model_dump().items() if name not in PLACES}
    own |= {"the data": job.data.fingerprint, "the base model's weights": fingerprint}
    main, *others = job.world.gather(own)
    for rank, other in enumerate(others, 1):
        if different := [name for name in main if other[name] != main[name]]:
            raise LoraFfnError(
                f"Processes 0 and {rank} differ in {', '.join(different)}. "
                "Give every machine the same command, data and model."
            )


def _commit(config: TrainConfig) -> str | None:
    """The commit of a hub model whose config was just read, so that a later upload cannot change the run's base."""
    folder = local_folder(config.model, config.revision)
    return folder.name if folder and not Path(config.model).expanduser().is_dir() else config.revision
