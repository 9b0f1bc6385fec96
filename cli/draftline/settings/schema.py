"""Every setting, defined once: the command line, profiles and the Python API all read this table."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, get_args

from draftline.text.files import Text
from draftline.text.wrapping import INPUT

MAX_DRAFT = 255
MAX_PARALLEL = 64
MAX_CONTEXT = 2**24
MAX_SEED = 2**64 - 1
_MOST_BIAS = 1e6
DEFAULT_CHAIN = 4
DEFAULT_LENIENCE = 0.5

DRAFTERS = ("model", "repeats", "phrases", "copies", "prediction", "grammar")

InstructionSet = Literal["auto", "avx2", "avx-vnni", "avx512", "avx512-vnni", "neon", "neon-i8mm"]

CacheType = Literal["f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]

MODEL_DEFAULTS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
}
"""The settings whose defaults a GGUF can change, and its name for each."""

Scope = Literal["engine", "request", "command"]
"""When a setting is read: as the models load, for each request, or by the command around the engine."""


@dataclass(frozen=True)
class Option:
    """How a setting is spelt, explained and bounded."""

    panel: str
    scope: Scope
    help: str
    metavar: str = ""
    aliases: tuple[str, ...] = ()
    low: float | None = None
    high: float | None = None


def _option(default: Any, *option: Any, **more: Any) -> Any:
    return field(default=default, metadata={"option": Option(*option, **more)})


_MODELS, _DRAFTING, _SAMPLING = "Models", "Drafting", "Sampling"
_PROMPT, _MACHINE, _OUTPUT = "Prompt", "Machine", "Output"


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str | None = _option(
        None, _MODELS, "engine",
        "The model that answers: a .gguf file, a folder of safetensors, owner/repo[:QUANT] or a "
        "huggingface.co link.",
        "SPEC", ("-m",))
    draft: str | None = _option(
        None, _MODELS, "engine",
        "The small model or trained head that guesses ahead, named as for --model. auto looks for one, "
        "self uses part of the main model, and none does without.",
        "SPEC", ("-md", "--model-draft"))
    lora: tuple[Path, ...] = _option(
        (), _MODELS, "engine", "A LoRA adapter in GGUF, for the main model. Repeatable.", "FILE")
    offline: bool = _option(False, _MODELS, "engine", "Download nothing, and use only what is on disk.")

    strategy: Literal["auto", "fixed", "off"] = _option(
        "auto", _DRAFTING, "request",
        "How to draft. auto: as much as makes it faster. fixed: always --draft-max tokens. off: not at all. "
        "Setting --draft-max, --draft-min or --draft-p-min switches to fixed. Add --strategy auto to use "
        "them as limits.")
    draft_max: int | None = _option(
        None, _DRAFTING, "request",
        f"The most tokens in a draft. Default: {DEFAULT_CHAIN} for fixed, and no limit for auto.",
        "N", ("--draft-length", "--spec-draft-n-max"), low=0, high=MAX_DRAFT)
    draft_min: int = _option(
        0, _DRAFTING, "request", "Drop any draft with fewer tokens than this.", "N", low=0, high=MAX_DRAFT)
    draft_p_min: float = _option(
        0.0, _DRAFTING, "request", "End a draft where the draft model is less sure than this probability.",
        "P", ("--draft-min-probability", "--spec-draft-p-min"), low=0, high=1)
    drafters: tuple[str, ...] = _option(
        (), _DRAFTING, "request", f"Draft only with some of {', '.join(DRAFTERS)}.", "NAME,NAME")
    prediction: Path | Text | None = _option(
        None, _DRAFTING, "request",
        "Text that the answer will resemble, such as the file to be edited. It makes the answer faster, "
        "and never changes it.",
        "FILE")
    accept: Literal["exact", "rejection", "lenient"] = _option(
        "exact", _DRAFTING, "request",
        "How drafts are checked. exact: the same answer as without drafts. rejection: an equally likely "
        "answer. lenient: faster, but may be worse.")
    lenience: float | None = _option(
        None, _DRAFTING, "request",
        "How much --accept lenient lets through. With 0.3, it keeps a token that is at least 70% as likely "
        f"as the best one. Default: {DEFAULT_LENIENCE}.",
        "X", low=0, high=1)

    max_tokens: int | None = _option(
        None, _SAMPLING, "request", "The most tokens in the answer. Default, or -1: until the model stops.",
        "N", ("-n",), low=1)
    temperature: float = _option(
        0.8, _SAMPLING, "request", "How much the answer varies. 0 always takes the likeliest token.",
        "T", ("--temp",), low=0, high=100)
    top_k: int = _option(
        40, _SAMPLING, "request", "Choose only among the K likeliest tokens. 0 allows all.", "K", low=0)
    top_p: float = _option(
        0.95, _SAMPLING, "request", "Choose only among the likeliest tokens whose probabilities add up to P.",
        "P", low=0, high=1)
    min_p: float = _option(
        0.05, _SAMPLING, "request", "Drop tokens less than P times as likely as the top one.",
        "P", low=0, high=1)
    repeat_penalty: float = _option(
        1.0, _SAMPLING, "request", "Discourage the last 64 tokens from coming again. 1 is off, 1.1 is mild.",
        "X", low=0.01, high=100)
    presence_penalty: float = _option(
        0.0, _SAMPLING, "request", "Subtract X from the logits of the last 64 tokens.",
        "X", low=-100, high=100)
    frequency_penalty: float = _option(
        0.0, _SAMPLING, "request", "Like --presence-penalty, but once for each time that a token appeared.",
        "X", low=-100, high=100)
    seed: int | None = _option(
        None, _SAMPLING, "request",
        "The same seed gives the same answer. Default, or -1: a random one, which the summary shows.",
        "N", low=0, high=MAX_SEED)
    stop: tuple[str, ...] = _option(
        (), _SAMPLING, "request", "End the answer before this text. Repeatable.", "TEXT")
    logit_bias: tuple[str, ...] = _option(
        (), _SAMPLING, "request",
        "Add to a token's logit: 15043+2 favours token 15043, and 15043-inf bans it. Repeatable.", "ID+X")
    grammar: Path | Text | None = _option(
        None, _SAMPLING, "request", "Write only what this GBNF grammar allows.", "FILE|TEXT")
    json_schema: Path | Text | None = _option(
        None, _SAMPLING, "request", "Write only JSON that fits this JSON Schema.", "FILE|TEXT")
    logprobs: int | None = _option(
        None, _SAMPLING, "request",
        "Add each token's log-probability to the JSON, with those of the N likeliest tokens at its place.",
        "N", low=0, high=100)

    prompt: str | None = _option(None, _PROMPT, "command", "The same as PROMPT.", "TEXT", ("-p",))
    file: Path | None = _option(None, _PROMPT, "command", "Read the prompt from a file.", "FILE", ("-f",))
    encoding: str | None = _option(
        None, _PROMPT, "request", "How to read text files that are not Unicode, such as cp1252.", "NAME")
    system: str | None = _option(
        None, _PROMPT, "request", "The system prompt, which tells the model how to behave.", "TEXT", ("-s",))
    raw: bool = _option(False, _PROMPT, "request", "Skip the chat template: continue the prompt as it is.")
    prompt_template: str | None = _option(
        None, _PROMPT, "request",
        f"Wrap each prompt in this text, as in 'Translate: {INPUT}'. In a batch, it may also name columns.",
        "TEXT")
    think: bool | None = _option(
        None, _PROMPT, "request", "Whether a reasoning model thinks first. Default: its template decides.")
    reasoning_effort: Literal["low", "medium", "high"] | None = _option(
        None, _PROMPT, "request", "How long a model thinks, if its template knows this, as gpt-oss's does.",
        "low|medium|high")
    reasoning_budget: int | None = _option(
        None, _PROMPT, "request", "End the thinking after N tokens. Default, or -1: no limit.", "N", low=0)
    tools: Path | Text | None = _option(
        None, _PROMPT, "request", "Functions that the model may call, as a JSON list in OpenAI's shape.",
        "FILE|TEXT")
    tool_choice: str = _option(
        "auto", _PROMPT, "request",
        "Whether it calls one: auto lets it choose, and none, required or a tool's name decide for it. "
        "'auto a,b' and 'required a,b' allow only those tools.",
        "CHOICE")
    parallel_tool_calls: bool = _option(True, _PROMPT, "request", "Allow several calls in one reply.")
    chat_template: Path | Text | None = _option(
        None, _PROMPT, "request", "A Jinja chat template, in place of the model's.", "FILE")
    template_variables: str | None = _option(
        None, _PROMPT, "request",
        'Further variables for the chat template, such as {"preserve_thinking": true}.', "JSON")

    ctx_size: int | None = _option(
        None, _MACHINE, "engine",
        "The most tokens of a prompt and its answer together. 0 is all that the model was trained for. "
        "Default: up to 4096, and for serve up to 65536 as memory allows.",
        "N", ("-c",), low=0, high=MAX_CONTEXT)
    ctx_size_draft: int | None = _option(
        None, _MACHINE, "engine", "The draft model's context. Default: the main model's.",
        "N", ("-cd",), low=0, high=MAX_CONTEXT)
    gpu_layers: int | None = _option(
        None, _MACHINE, "engine",
        "Layers of the main model on GPUs and workers, or all. Default, or -1: as many as fit.",
        "N", ("-ngl",), low=0, high=2**31 - 1)
    gpu_layers_draft: int | None = _option(
        None, _MACHINE, "engine", "Like --gpu-layers, for the draft model.",
        "N", ("-ngld",), low=0, high=2**31 - 1)
    tensor_split: tuple[float, ...] = _option(
        (), _MACHINE, "engine",
        "Each device's share of those layers, such as 3,1. Workers come first. Default: by free memory.",
        "X,X", ("-ts",))
    n_cpu_moe: int | None = _option(
        None, _MACHINE, "engine",
        "Keep the experts of the first N layers on the CPU. Default, or -1: as many as do not fit.",
        "N", ("-ncmoe",), low=0, high=2**31 - 1)
    rpc: tuple[str, ...] = _option(
        (), _MACHINE, "engine", "Put layers of the main model on this worker, or on none. Repeatable.",
        "HOST:PORT")
    rpc_timeout: float = _option(
        30.0, _MACHINE, "engine", "Give up on a worker that is silent for this long.",
        "SECONDS", low=1, high=10**6)
    cache_type_k: CacheType = _option(
        "f16", _MACHINE, "engine",
        f"The format of the keys in the main model's cache: {', '.join(get_args(CacheType))}.",
        "TYPE", ("-ctk",))
    cache_type_v: CacheType = _option(
        "f16", _MACHINE, "engine", "Like --cache-type-k, for the values.", "TYPE", ("-ctv",))
    threads: int | None = _option(
        None, _MACHINE, "engine",
        "A fixed number of threads. Default, or -1: one for each core, and fewer while that is faster.",
        "N", ("-t",), low=1, high=512)
    parallel: int | None = _option(
        None, _MACHINE, "engine",
        "The most requests to answer at once. Default, or -1: as many as fit in memory and make it faster.",
        "N", ("-np",), low=1, high=MAX_PARALLEL)
    prompt_cache: bool = _option(
        True, _MACHINE, "engine",
        "Keep long prompts on disk, so that they need not be read again. Default: on, but off for serve.")
    prompt_cache_size: float = _option(
        4.0, _MACHINE, "engine", "The most disk that the prompt cache takes.", "GB", low=0, high=10**6)
    keep_alive: float | None = _option(
        None, _MACHINE, "command",
        "How long the models stay loaded after their last use, such as 90s or 1h. With 0, the command "
        "loads them for itself alone. Default: DRAFTLINE_KEEP_ALIVE, or else 5m.",
        "DURATION", low=0, high=720 * 3600)
    kernels: Literal["auto", "on", "off"] = _option(
        "auto", _MACHINE, "engine",
        "Whether to compute with draftline's own CPU code. auto: where it is faster than llama.cpp's. on: "
        "always, or fail.")
    instruction_set: InstructionSet = _option(
        "auto", _MACHINE, "engine",
        "Make draftline's kernels use this instruction set, to compare it with the best one. "
        f"One of {', '.join(get_args(InstructionSet))}.", "NAME")

    json: bool = _option(False, _OUTPUT, "command", "Print the result as JSON.")
    stats: bool = _option(True, _OUTPUT, "command", "Print a one-line summary on standard error.")
    show_drafts: bool = _option(False, _OUTPUT, "command", "Colour each token by what drafted it.")
    verbose: bool = _option(False, _OUTPUT, "engine", "Show llama.cpp's log, and tracebacks.", "", ("-v",))

    chosen: frozenset[str] = field(default=frozenset(), compare=False)
    """Not an option. Those of `MODEL_DEFAULTS` that were given, if only as the usual default."""

    is_draft_open: bool = field(default=False, compare=False)
    """Not an option. Whether a main model was given with no word about a draft, so a command may find one."""

    is_draft_required: bool = field(default=False, compare=False)
    """Not an option. Whether the draft must load, as when a flag or the user's own profile names it."""

    def is_left_to_model(self, name: str) -> bool:
        return name in MODEL_DEFAULTS.keys() - self.chosen and getattr(self, name) == getattr(Settings, name)

    def with_defaults(self, of_model: Mapping[str, Any]) -> Self:
        return replace(self, **{name: of_model[name] for name in of_model if self.is_left_to_model(name)})

    @property
    def longest_draft(self) -> int:
        unset = DEFAULT_CHAIN if self.strategy == "fixed" else MAX_DRAFT
        return unset if self.draft_max is None else self.draft_max

    @property
    def constrained(self) -> bool:
        return bool(self.grammar or self.json_schema or self.tools)

    @cached_property
    def biases(self) -> dict[int, float]:
        return dict(map(parse_bias, self.logit_bias))

    def drafts_with(self, drafter: str) -> bool:
        return self.strategy != "off" and (drafter in self.drafters or not self.drafters)
# fmt: on


OPTIONS: dict[str, Option] = {
    item.name: item.metadata["option"] for item in fields(Settings) if item.metadata
}
COMMAND_ONLY = frozenset(name for name, option in OPTIONS.items() if option.scope == "command")
TYPES: dict[str, Any] = {item.name: item.type for item in fields(Settings) if item.metadata}
SWITCHES = frozenset(name for name, kind in TYPES.items() if kind in (bool, bool | None))
FILES = frozenset(name for name, kind in TYPES.items() if Path in get_args(kind) and name != "lora")


def key(name: str) -> str:
    """A setting's spelling in a profile and, after two dashes, on the command line."""
    return name.replace("_", "-")


def parse_bias(text: str) -> tuple[int, float]:
    """Parses a logit bias in llama.cpp's notation, such as `15043+2`. Raises `ValueError`."""
    if not (found := re.fullmatch(r"(\d{1,9})([-+](?:inf|[\d.]+(?:e[-+]?\d+)?))", text.strip())):
        raise ValueError
    return int(found[1]), max(min(float(found[2]), _MOST_BIAS), -_MOST_BIAS)
