"""Scripted models. Their logits depend on all that is in their cache, so a bad rollback shows."""

import itertools
import zlib

import numpy as np

from draftline.settings.schema import Settings
from draftline.speculation.acceptance import exact
from draftline.speculation.drafters.chain import ChainDrafter
from draftline.speculation.drafters.none import NoDrafter
from draftline.speculation.loop import Loop
from draftline.speculation.model import CachedModel
from draftline.speculation.sampling import Sampler
from draftline.stream import Stream

VOCAB = 257
END = 256
PROMPT = [1, 2, 0]


class ScriptedModel:
    """Refuses whatever would abort llama.cpp, and reuses its logits buffer as llama.cpp does."""

    def __init__(self, script, *, context_size=512, vocab_size=VOCAB):
        self.script, self.context_size, self.vocab_size = script, context_size, vocab_size
        self.cache = []
        self.tokens_read = 0
        self._buffer = np.empty((256, vocab_size), np.float32)

    def extend(self, tokens, start, outputs):
        assert start == len(self.cache), "a gap or an overlap in the cache"
        assert start + len(tokens) <= self.context_size, "past the context"
        assert outputs <= len(tokens)
        assert all(0 <= token < self.vocab_size for token in tokens)
        self.cache += tokens
        self.tokens_read += len(tokens)
        self._buffer.fill(np.nan)
        for row in range(outputs):
            self._buffer[row] = self.script(self.cache[: len(self.cache) - outputs + row + 1])
        return self._buffer[:outputs]

    def truncate(self, length):
        del self.cache[length:]
        return True


def chaotic(salt=0, size=VOCAB):
    """Any change to the history changes every logit. It never ends its turn."""

    def script(history):
        logits = 3 * np.random.default_rng([salt, digest(history)]).standard_normal(size)
        logits[END : END + 1] = -50
        return logits

    return script


def reciting(tokens):
    """Says `tokens` after PROMPT. Once its history is anything else, it babbles."""
    full = [*PROMPT, *tokens]

    def script(history):
        logits = chaotic()(history)
        if len(history) < len(full) and history == full[: len(history)]:
            logits[full[len(history)]] = 100
        return logits

    return script


def useless(script):
    return lambda history: -script(history) - 100 * (np.arange(VOCAB) == END)


def sometimes(script, share=0.6):
    return lambda history: (script if digest(history) % 100 < 100 * share else chaotic(99))(history)


def digest(history):
    return zlib.crc32(np.array(history, np.int32).tobytes())


class Rig:
    """The loop and a stream on scripted models. Token i is byte i. Each look at the clock takes a second."""

    def __init__(self, main, draft=None, *, context_size=512):
        self.main = self._model(main, context_size)
        self.draft = draft and self._model(draft, context_size)
        self._main, self._draft = CachedModel(self.main), self.draft and CachedModel(self.draft)

    @staticmethod
    def _model(given, context_size):
        return given if isinstance(given, ScriptedModel) else ScriptedModel(given, context_size=context_size)

    def stream(self, prompt=PROMPT, *, n=40, stop=(), sampler=None, accept=exact, longest=4, **shape):
        sampler = sampler or Sampler()
        drafter = NoDrafter()
        if self._draft:
            drafter = ChainDrafter(self._draft, sampler, self.main.vocab_size, {END}, longest, **shape)
        return Stream(
            Loop(self._main, drafter, sampler, accept, {END}),
            prompt,
            Settings(max_tokens=n, stop=stop),
            piece=lambda token: bytes([token % 256]),
            kernels=False,
            clock=itertools.count().__next__,
        )

    def reply(self, *arguments, **options):
        stream = self.stream(*arguments, **options)
        pieces = list(stream)
        assert "".join(pieces) == stream.reply.text
        return stream.reply


def by_hand(script, n=40, sampler=None, prompt=PROMPT):
    """Plain decoding, with no cache and none of the loop's code."""
    history = list(prompt)
    while len(history) < len(prompt) + n and history[-1] != END:
        history.append((sampler or Sampler()).pick(script(history).astype(np.float32), history))
    return history[len(prompt) :]
