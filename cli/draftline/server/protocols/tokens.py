"""Answers llama-server's `/tokenize` and `/detokenize`."""

from draftline.engine.engine import Engine
from draftline.server import limits
from draftline.server.catalog import Served
from draftline.server.protocols.exchange import Json
from draftline.server.protocols.fields import Fields


def tokenize(fields: Fields, served: Served, engine: Engine) -> Json:
    text = fields.get("content", str, "")
    limits.check_text([text], {}, 1, served.context_size)
    with_bos, parse_control = fields.get("add_special", bool, False), fields.get("parse_special", bool, True)
    tokens = engine.encode(text, with_bos=with_bos, parse_control=parse_control)
    if not fields.get("with_pieces", bool, False):
        return {"tokens": tokens}
    pieces = {token: _shown(engine.decode([token])) for token in {*tokens}}
    return {"tokens": [{"id": token, "piece": pieces[token]} for token in tokens]}


def detokenize(fields: Fields, served: Served, engine: Engine) -> Json:
    tokens = fields.get("tokens", list, [])
    if not all(type(token) is int for token in tokens):
        raise fields.wrong("tokens", "a list of token ids", tokens)
    return {"content": engine.decode(tokens).decode(errors="replace")}


def _shown(piece: bytes) -> str | list[int]:
    """A part of a character is given as its bytes."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return [*piece]
