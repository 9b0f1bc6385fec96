"""Runs chat templates, as a process of its own.

Jinja's sandbox keeps a template from Python's internals, but not from looping or growing without end.
A process can be given limits. Each line of input is a request, and each line of output its answer, in JSON.
"""

import json
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_CPU_SECONDS, _BYTES = 2, 2**29
_OWN_TEXT = 2**20
"""A template's output must be shorter than this many characters plus four times its request."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is just its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes for HTML, which is not what models were trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=4)
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern)
    )
    return environment.from_string(source)


def _answer(line: str) -> dict[str, str]:
    try:
        source, variables = json.loads(line)
        text = _compiled(source).render(variables)
        text.encode()
    except MemoryError:
        return {"error": "it grows without end"}
    except Exception as error:  # A template is a program, and can fail in any way that one can.
        where = f"line {error.lineno}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
        return {"error": f"{where}{error}"[:1000] or type(error).__name__}
    return {"text": text} if len(text) < _OWN_TEXT + 4 * len(line) else {"error": "it grows without end"}


def _limit_memory() -> None:
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
    else:  # macOS limits only the address space, of which a new process has hundreds of gigabytes already.
        import psutil

        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _BYTES,) * 2)


if __name__ == "__main__":
    with suppress(ValueError, OSError):  # The limit may be lower already.
        _limit_memory()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for request in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        print(json.dumps(_answer(request)), flush=True)
