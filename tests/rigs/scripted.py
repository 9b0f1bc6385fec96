"""Scripted models. Their logits depend on all that is in their cache, so a bad rollback shows."""

import zlib
from dataclasses import asdict, replace

import numpy as np

from draftline.drafting import Drafting
from draftline.settings.schema import Settings
from draftline.speculation.model import CachedModel
from draftline.speculation.sampling import Sampler
from draftline.stream import Stream

VOCAB = 257
END = 256
PROMPT = [1, 2, 0]


class ScriptedModel:
    """Refuses whatever would abort llama.cpp, and reuses its logits buffer as llama.cpp does.

    A pass takes `cost(width)` seconds, on no clock but `seconds`.
    """

    can_branch = True

    def __init__(self, script, *, context_size=512, vocab_size=VOCAB, cost=lambda width: 1, can_move=True):
        self.script, self.context_size, self.vocab_size = script, context_size, vocab_size
        self.cost, self.can_move = cost, can_move
        self.cache, self.widths, self.seconds = [], [], 0
        self._parents, self._settled = [], 0
        self._buffer = np.empty((256, vocab_size), np.float32)

    def extend(self, tokens, start, outputs, parents):
        assert start == len(self.cache), "a gap or an overlap in the cache"
        assert start + len(tokens) <= self.context_size, "past the context"
        assert outputs <= min(len(tokens), 256)
        assert all(0 <= token < self.vocab_size for token in tokens)
        assert all(self._settled - 1 <= parent < cell for cell, parent in enumerate(parents, start))
        self.cache += tokens
        self._parents += parents
        self.widths.append(len(tokens))
        self.seconds += self.cost(len(tokens))
        self._buffer.fill(np.nan)
        for row in range(outputs):
            self._buffer[row] = self.script(self._down_to(len(self.cache) - outputs + row))
        return self._buffer[:outputs]

    def truncate(self, length, path=()):
        kept = [*range(length), *path]
        assert [self._parents[cell] for cell in kept] == [-1, *kept][: len(kept)], "not a chain"
        self.cache = [self.cache[cell] for cell in (kept if self.can_move else range(length))]
        self._settled = len(self.cache)
        self._parents = list(range(-1, self._settled - 1))
        return self._settled

    def _down_to(self, cell):
        below = []
        while cell >= self._settled:
            below.insert(0, self.cache[cell])
            cell = self._parents[cell]
        return self.cache[: self._settled] + below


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


def nearly(script):
    """Its first guess is often wrong where a later one is right, which is what trees are for."""
    return lambda history: (logits := script(history)) + chaotic(98, len(logits))(history).clip(-9) / 2


def digest(history):
    return zlib.crc32(np.array(history, np.int32).tobytes())


class Rig:
    """The loop and a stream on scripted models. Token i is byte i. Time passes only in the models."""

    def __init__(self, main, draft=None, *, context_size=512):
        self.main = self._model(main, context_size, 1)
        self.draft = draft and self._model(draft, context_size, 0.05)
        draft = self.draft and CachedModel(self.draft)
        self.drafting = Drafting(CachedModel(self.main), {END}, draft, self.clock)

    @staticmethod
    def _model(given, context_size, seconds):
        if isinstance(given, ScriptedModel):
            return given
        return ScriptedModel(
            given, context_size=context_size, cost=lambda width: seconds * (0.95 + width / 20)
        )

    def clock(self):
        return self.main.seconds + (self.draft.seconds if self.draft else 0)

    def stream(self, prompt=PROMPT, *, n=40, sampler=None, rule=None, **options):
        options = {"strategy": "fixed" if self.draft else "off", **asdict(sampler or Sampler()), **options}
        del options["constraint"]
        settings = Settings(max_tokens=n, **options)
        loop = self.drafting.loop(settings)
        loop = replace(loop, accept=rule or loop.accept)
        return Stream(loop, prompt, settings, piece=lambda token: bytes([token % 256]), kernels=False)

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
