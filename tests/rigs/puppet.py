"""A model with a real vocabulary and a real template, which writes what it is told to."""

import hashlib
import os
import shutil
from pathlib import Path

import gguf
import numpy as np

from draftline.models.header import read_header
from tests.rigs.instruction_sets import KEPT

_WRITTEN = KEPT / "puppets"
_WIDTH = 32
_COPIED_KEYS = ("model", "pre", "bos_token_id", "eos_token_id", "add_bos_token", "add_space_prefix")


def write(path, vocabulary, template, controls=()):
    """`vocabulary` is a GGUF that has only that. Its weights are all zeros.

    Writing a real vocabulary takes seconds, so each model is kept between runs.
    """
    inputs = hashlib.sha256(repr(list(controls)).encode())
    for file in (Path(__file__), vocabulary, template):
        inputs.update(file.read_bytes())
    if not (kept := _WRITTEN / f"{inputs.hexdigest()[:16]}.gguf").exists():
        _WRITTEN.mkdir(parents=True, exist_ok=True)
        _write(partial := kept.with_suffix(f".{os.getpid()}"), vocabulary, template, controls)
        partial.rename(kept)
    return shutil.copyfile(kept, path)


def _write(path, vocabulary, template, controls):
    source, writer = read_header(vocabulary).metadata, gguf.GGUFWriter(path, "llama")
    for key, value in {"block_count": 1, "context_length": 4096, "attention.head_count": 1}.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_chat_template(template.read_text())
    for key in {f"tokenizer.ggml.{name}" for name in _COPIED_KEYS} & source.keys():
        add = {bytes: writer.add_string, bool: writer.add_bool, int: writer.add_uint32}[type(source[key])]
        add(key, source[key].decode() if isinstance(source[key], bytes) else source[key])
    tokens = [*source["tokenizer.ggml.tokens"], *(name.encode() for name in controls)]
    writer.add_token_list(tokens)
    writer.add_token_types([*source["tokenizer.ggml.token_type"], *[gguf.TokenType.CONTROL] * len(controls)])
    for key in {"tokenizer.ggml.merges", "tokenizer.ggml.scores"} & source.keys():
        writer.add_array(key, [*source[key]])

    writer.add_tensor("token_embd.weight", np.zeros((len(tokens), _WIDTH), np.float16))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((_WIDTH, _WIDTH), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Puppet:
    """Makes an engine's main model favour a text, token by token, and then its end."""

    def __init__(self, engine):
        self.engine, self.vocabulary, main = engine, engine._pair.main.weights.vocabulary, engine._pair.main
        self._script, self._prompt_length, extend = [], 0, main.extend

        def scripted(reads):
            (read,), logits = reads, extend(reads)
            places = {}
            for cell, parent in enumerate(read.parents, read.start):
                places[cell] = places.get(parent, parent) + 1
            for scores, place in zip(logits, [*places.values()][len(places) - read.outputs :], strict=True):
                at = place + 1 - self._prompt_length
                scores[min(self.vocabulary.end_tokens)] = 10
                scores[self._script[at : at + 1]] = 20
            return logits

        def with_next_script(*request):
            answer = prepare(*request)
            if self._due:
                self._script = self.vocabulary.tokenize(self._due.pop(0), parse_control=True)
                self._prompt_length = answer.job.prompt_length
                self.prompts.append(self.text_of(answer.job.history))
            return answer

        self._due, self.prompts, prepare = [], [], engine._prepare
        main.extend, engine._prepare = scripted, with_next_script

    def will_say(self, *texts):
        """One for each of the next requests. Their `prompts` are kept as text."""
        self._due, self.prompts = [*texts], []

    def text_of(self, tokens):
        names = {token: name.encode() for name, token in self.vocabulary.control_tokens.items()}
        return b"".join(names.get(token) or self.vocabulary.piece(token) for token in tokens).decode()

    def says(self, text, messages, *, by_id=True, **options):
        """Returns the reply, and the prompt as text."""
        prompt = self.engine.tokenize(messages, **options)
        self._script, self._prompt_length = self.vocabulary.tokenize(text, parse_control=by_id), len(prompt)
        options = {"temperature": 0, "max_tokens": 60, "draft_max": 3} | options
        return self.engine.generate(messages, **options), self.text_of(prompt)
