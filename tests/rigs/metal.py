"""Makes a worker ask for the working memory that Metal would, so that llama.cpp's own planner adds it up."""

import struct
from contextlib import nullcontext

from draftline.backend import context
from draftline.backend.rpc.link import Link
from draftline.backend.rpc.protocol import NUMBER, Command
from draftline.backend.sequences import SEQUENCES

_SHAPE = struct.Struct("<20x4I4I")


def size_attention_as_it_does(monkeypatch):
    """Metal gathers the listed rows of the keys and of the values, in F16, for each slice of a pass."""
    usual = Link._short_reply

    def reply(link, command, head, body, length):
        if command != Command.ALLOCATION_SIZE:
            return usual(link, command, head, body, length)
        node, _, keys, values, _, _, rows, *_ = (
            _SHAPE.unpack_from(body, at) for at in range(4, len(body), (len(body) - 4) // 11)
        )
        gathered = sum(2 * cache[0] * cache[2] * rows[0] * rows[1] for cache in (keys, values))
        return NUMBER.pack(node[3] * node[7] + gathered)

    monkeypatch.setattr(Link, "_short_reply", reply)


def reserve_as_on_a_cpu(monkeypatch):
    """With row lists, and a slice for every sequence."""
    usual = context.Context._parameters

    def parameters(*arguments):
        (found := usual(*arguments)).n_seq_max = SEQUENCES
        return found

    monkeypatch.setattr(context.Context, "_parameters", parameters)
    monkeypatch.setattr(context, "_row_lists", lambda wanted: nullcontext())
