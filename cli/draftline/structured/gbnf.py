"""Reads a grammar in llama.cpp's GBNF, and compiles it with llguidance.

llama.cpp's own matcher takes exponential time on an ambiguous grammar, and prints its syntax errors. Here a
grammar without recursion becomes one regular expression. In any other, each character is a terminal of its
own, or llguidance's greedy lexer would change the meaning.
"""

import re
import threading
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from draftline.errors import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MOST_REPEATS, _MOST_LEVELS = 10**6, 256
_MOST_RULES, _MOST_IN_A_TERMINAL = 10_000, 500
"""Groups count as rules. The limits keep llguidance within its stack."""
_STACK_BYTES, _stack_size_lock = 2**28, threading.Lock()
_OPTIONS = '%llguidance {"no_forcing": true}\n'
"""Forced text may be endless, so llguidance must not read ahead through it."""

_CHARACTER = r"""(?:\\(?:x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}|[-trn\\"\[\]])|[^\\\0])"""
_LEXEME = re.compile(
    rf"""(?P<space> [ \t]+ | \#[^\r\n]* ) | (?P<newline> [\r\n] ) | (?P<name> [\w-]+ )
    | (?P<text> "(?:(?!"){_CHARACTER})*+" | \[(?:(?!\]){_CHARACTER})*+\] | \. )
    | (?P<token> !?<(?: \[ \d{{1,9}}(?:-\d{{1,9}})? (?:,\d{{1,9}}(?:-\d{{1,9}})?)* \] | [^\[>\0][^>\0]* )> )
    | (?P<repeat> [*+?] | \{{ \s*\d{{1,18}}\s* (?:,\s*\d{{0,18}}\s*)? \}} )
    | (?P<sign> ::= | [()|] ) | (?P<other> . )""",
    re.VERBOSE | re.ASCII | re.DOTALL,
)
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_MALFORMED = {
    '"': "a string has no end, or an unknown escape",
    "[": "a character class has no end, or an unknown escape",
    "{": "a repetition must look like {2}, {2,} or {2,5}",
    "<": "a token must look like <[1]> or <name>",
}


class Lexeme(NamedTuple):
    kind: str
    text: str
    line: int


class Grammar(NamedTuple):
    matcher: "LLMatcher"
    subject: str
    """What an error calls it."""
    tokens: list[Lexeme]
    """Its references to tokens. The matcher knows each as a special symbol, in this order."""


def unusable(subject: str, line: int | None, cause: str) -> InputError:
    where = f"line {line}: " if line else ""
    return InputError(f"{subject} cannot be used ({where}{cause}): correct it.")


@lru_cache(maxsize=4)
def read_gbnf(text: str, subject: str) -> Grammar:
    """Unlike llama.cpp, this allows underscores in names, a `|` that starts a line, and left recursion."""
    from draftline.structured.matcher import FIRST_SPECIAL, UnsupportedError  # Slow to import.

    rules, lark = _rules(text, subject), _Lark(subject, FIRST_SPECIAL)
    for rule in rules:
        lark.add(rule)
    defined, lexemes = {rule[0].text for rule in rules}, [one for rule in rules for one in rule]
    if missing := next((one for one in lexemes if one.kind == "name" and one.text not in defined), None):
        raise unusable(subject, missing.line, f"no rule is named {missing.text[:100]}")
    if "root" not in defined:
        raise unusable(subject, None, "no rule is named root")
    if len(lark.rules) > _MOST_RULES:
        raise unusable(subject, None, f"it has more than {_MOST_RULES:,} rules and groups")
    tokens = [one for _, one in lark.tokens.values()]
    source = "".join(f"{name}: {body}\n" for name, body in lark.rules.items())
    if len(lark.rules) <= _MOST_IN_A_TERMINAL:
        with suppress(UnsupportedError):  # It has recursion, or names a token.
            as_terminals = re.sub(r"\b(rule|part)(?=\d)", lambda name: name[0].upper(), source)
            return Grammar(_compiled(f"start: RULE0\n{as_terminals}", 0), subject, tokens)
    try:
        return Grammar(_compiled(f"start: rule0\n{source}", len(tokens)), subject, tokens)
    except UnsupportedError as error:
        raise unusable(subject, None, str(error)) from None


def _compiled(lark: str, specials: int) -> "LLMatcher":
    """Compiles on a thread with a large stack, on which llguidance follows one rule into the next."""
    from concurrent.futures import ThreadPoolExecutor

    from draftline.structured.matcher import fresh_matcher

    with ThreadPoolExecutor(1) as thread, _stack_size_lock:  # Only the start needs the lock.
        usual = threading.stack_size(_STACK_BYTES)
        try:
            work = thread.submit(fresh_matcher, _OPTIONS + lark, specials)
        finally:
            threading.stack_size(usual)
    return work.result()


def _rules(text: str, subject: str) -> list[list[Lexeme]]:
    """Splits a grammar into rules. A line break ends one, except in parentheses or beside `|` or `::=`."""
    rules: list[list[Lexeme]] = []
    line, depth, is_new_line, has_leading_bars = 1, 0, True, False
    for found in _LEXEME.finditer(text):
        one, line = Lexeme(str(found.lastgroup), found[0], line), line + found[0].count("\n")
        if one.kind in ("space", "newline"):
            is_new_line |= one.kind == "newline"
            continue
        if not rules or (is_new_line and depth <= 0 and rules[-1][-1].text not in ("::=", "|")):
            if rules and one.text == "|":
                has_leading_bars = True
            else:
                rules.append([])
        if one.kind == "repeat":
            one = one._replace(text="".join(one.text.split()))
        rules[-1].append(one._replace(kind="leading bar") if is_new_line and one.text == "|" else one)
        depth, is_new_line = depth + (one.text == "(") - (one.text == ")"), False
        if depth > _MOST_LEVELS:
            raise unusable(subject, line, f"the depth of parentheses is more than {_MOST_LEVELS}")
    # To llama.cpp, a `|` right after `::=` follows an empty alternative. In this style it only starts a list.
    for rule in rules if has_leading_bars else ():
        if len(rule) > 2 and rule[2].kind == "leading bar":
            del rule[2]
    return rules


class _Lark:
    """Checks the syntax of rules, and translates them into llguidance's dialect of Lark."""

    def __init__(self, subject: str, first_special: int) -> None:
        self.rules: dict[str, str] = {}
        self.tokens: dict[str, tuple[int, Lexeme]] = {}
        self._subject, self._first_special, self._names = subject, first_special, {"root": "rule0"}

    def add(self, rule: list[Lexeme]) -> None:
        if rule[0].kind != "name" or [one.text for one in rule[1:2]] != ["::="]:
            raise unusable(self._subject, rule[0].line, "expecting a rule's name and ::=")
        groups: list[tuple[int, list[list[str]]]] = [(rule[0].line, [[]])]
        """The rule and each open group in it: its line, and the items of its alternatives so far."""
        for one in rule[2:]:
            items = groups[-1][1][-1]
            if one.kind in ("name", "text", "token"):
                items.append(self._item(one))
            elif one.kind == "repeat":
                items[-1:] = [self._repeated("".join(items[-1:]), one)]
            elif one.text == "|":
                groups[-1][1].append([])
            elif one.text == "(":
                groups.append((one.line, [[]]))
            elif one.text == ")" and groups[1:]:
                group = self._helper(_choice(groups.pop()[1]))
                groups[-1][1][-1].append(group)
            else:
                raise unusable(self._subject, one.line, _MALFORMED.get(one.text, f"unexpected {one.text!r}"))
        if groups[1:]:
            raise unusable(self._subject, groups[-1][0], "a ( is not closed")
        self.rules[self._item(rule[0])] = self._as_loop(self._item(rule[0]), groups[0][1])

    def _as_loop(self, name: str, alternatives: list[list[str]]) -> str:
        """Turns `a ::= x a | y` into `a ::= x* y`. An Earley parser slows down as the first recurs."""
        optional = f"{name}{{0,1}}"
        again = [items[:-1] for items in alternatives if items[-1:] in ([name], [optional])]
        last = [one[:-1] if one[-1:] == [optional] else one for one in alternatives if one[-1:] != [name]]
        if not (again and last):
            return _choice(alternatives)
        return f"{self._helper(_choice(again))}* {self._helper(_choice(last))}"

    def _item(self, one: Lexeme) -> str:
        if one.kind == "name":
            return self._names.setdefault(one.text, f"rule{len(self._names)}")
        if one.kind == "token":
            number, _ = self.tokens.setdefault(one.text, (self._first_special + len(self.tokens), one))
            return f"<[{number}]>"
        if one.text.startswith('"'):
            return " ".join(f"/{_code(letter)}/" for letter in re.findall(_CHARACTER, one.text[1:-1]))
        if one.text == ".":
            return "/(?s:.)/"
        negation = "^" * one.text.startswith("[^")
        spans = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", one.text[1 + len(negation) : -1])
        inside = "".join(f"{_code(first)}-{_code(last or first, is_last=True)}" for first, last in spans)
        return inside and f"/[{negation}{inside}]/"

    def _repeated(self, item: str, repeat: Lexeme) -> str:
        bounds = {"*": "0,", "+": "1,", "?": "0,1"}.get(repeat.text, repeat.text[1:-1]).split(",")
        fewest, most = int(bounds[0]), int(bounds[-1] or _MOST_REPEATS)
        if not item:
            raise unusable(
                self._subject, repeat.line, f"{repeat.text[0]} follows nothing that it could repeat"
            )
        if fewest > min(most, _MOST_REPEATS):
            cause = f"a repetition's bounds must rise, from at most {_MOST_REPEATS:,}"
            raise unusable(self._subject, repeat.line, cause)
        item = item if re.fullmatch(r"\w+|/[^/]*/", item) else self._helper(item)
        return f"{item}{{{fewest},{most if most < _MOST_REPEATS else ''}}}" if most else ""

    def _helper(self, body: str) -> str:
        self.rules[name := f"part{len(self.rules)}"] = body
        return name


def _choice(alternatives: list[list[str]]) -> str:
    return " | ".join(" ".join(items).strip() or '""' for items in alternatives)


def _code(letter: str, *, is_last: bool = False) -> str:
    """Spells one character for a regular expression. Those know no surrogates, so a range steps over them."""
    code = int(letter[2:], 16) if letter[2:] else ord(_ESCAPES.get(letter[1:], letter[-1]))
    if 0xD800 <= code < 0xE000:
        code = 0xD7FF if is_last else 0xE000
    return f"\\x{{{min(code, 0x10FFFF):x}}}"
