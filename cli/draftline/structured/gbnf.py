"""Checks a GBNF grammar, and rewrites it in the stricter form that llama.cpp reads.

llama.cpp prints a syntax error to standard error, without its line. So each one has to be found here first.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from draftline.errors import InputError

_MOST_REPEATS, _MOST_LEVELS = 2000, 256
"""llama.cpp's limits. It counts the rules that a repetition expands to."""

_CHARACTER = r"""(?:\\(?:x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}|[-trn\\"\[\]])|[^\\\0])"""
_LEXEME = re.compile(
    rf"""(?P<space> [ \t]+ | \#[^\r\n]* ) | (?P<newline> [\r\n] ) | (?P<name> [\w-]+ )
    | (?P<text> "(?:(?!"){_CHARACTER})*+" | \[(?:(?!\]){_CHARACTER})*+\] | \. )
    | (?P<token> !?<(?: \[ \d{{1,9}}(?:-\d{{1,9}})? (?:,\d{{1,9}}(?:-\d{{1,9}})?)* \] | [^\[>\0][^>\0]* )> )
    | (?P<repeat> [*+?] | \{{ \s*\d{{1,18}}\s* (?:,\s*\d{{0,18}}\s*)? \}} )
    | (?P<sign> ::= | [()|] ) | (?P<other> . )""",
    re.VERBOSE | re.ASCII | re.DOTALL,
)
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
    gbnf: str
    subject: str
    """What an error calls it."""
    tokens: list[Lexeme]
    """Its references to tokens, which can be checked only with a vocabulary."""
    lines: dict[int, int]
    """The line of each rule, by the number that llama.cpp gives the rule."""


def unusable(subject: str, line: int | None, cause: str) -> InputError:
    where = f"line {line}: " if line else ""
    return InputError(f"{subject} cannot be used ({where}{cause}): correct it.")


@lru_cache(maxsize=4)
def read_gbnf(text: str, subject: str) -> Grammar:
    """Unlike llama.cpp, this allows underscores in names, and a `|` at the start of a line."""
    rules, checker = _rules(text, subject), _Checker(subject)
    for rule in rules:
        checker.check(rule)
    defined, lexemes = {rule[0].text for rule in rules}, [one for rule in rules for one in rule]
    if missing := next((one for one in lexemes if one.kind == "name" and one.text not in defined), None):
        raise unusable(subject, missing.line, f"no rule is named {missing.text[:100]}")
    if "root" not in defined:
        raise unusable(subject, None, "no rule is named root")
    gbnf = "\n".join(  # Without the empty string, llama.cpp would read past a last `|` into the next rule.
        " ".join(one.text.replace("_", "--") if one.kind == "name" else one.text for one in rule) + ' ""'
        for rule in rules
    )
    return Grammar(gbnf, subject, [one for one in lexemes if one.kind == "token"], checker.lines)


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


class _Checker:
    """Checks the syntax of rules. It numbers them as llama.cpp does, where groups and repeats count too."""

    def __init__(self, subject: str) -> None:
        self.lines: dict[int, int] = {}
        self._subject, self._count = subject, 0
        self._numbers: dict[str, int] = {}

    def check(self, rule: list[Lexeme]) -> None:
        if rule[0].kind != "name" or [one.text for one in rule[1:2]] != ["::="]:
            raise unusable(self._subject, rule[0].line, "expecting a rule's name and ::=")
        self.lines[self._number(rule[0].text)] = rule[0].line
        groups: list[int] = []
        """The numbers of the groups that are open."""
        size = 0
        """How many rules the last item stands for, or 0 if there is nothing to repeat."""
        for one in rule[2:]:
            if one.kind == "name":
                self._number(one.text)
            if one.kind in ("name", "text", "token"):
                size = one.text not in ('""', "[]", "[^]")
            elif one.kind == "repeat":
                size = self._repeated(size, one)
            elif one.text == "|":
                size = 0
            elif one.text == "(":
                groups.append(self._added(1, one.line))
                size = 0
            elif one.text == ")" and groups:
                size = self._count - groups.pop()
            else:
                raise unusable(self._subject, one.line, _MALFORMED.get(one.text, f"unexpected {one.text!r}"))
        if groups:
            raise unusable(self._subject, self.lines[groups[-1]], "a ( is not closed")

    def _repeated(self, size: int, repeat: Lexeme) -> int:
        bounds = {"*": "0,", "+": "1,", "?": "0,1"}.get(repeat.text, repeat.text[1:-1]).split(",")
        fewest, most = int(bounds[0]), int(bounds[-1] or _MOST_REPEATS + 1)
        is_endless = most > _MOST_REPEATS
        times = max(fewest if is_endless else most, 1)
        if not size:
            raise unusable(
                self._subject, repeat.line, f"{repeat.text[0]} follows nothing that it could repeat"
            )
        if size * times > _MOST_REPEATS or most < fewest:
            cause = f"a repetition's bounds must rise, and expand to at most {_MOST_REPEATS:,} rules"
            raise unusable(self._subject, repeat.line, cause)
        self._added(1 if is_endless else most - fewest, repeat.line)
        return size * times if most else 0

    def _number(self, name: str) -> int:
        if name not in self._numbers:
            self._numbers[name] = self._added(1, 0)
        return self._numbers[name]

    def _added(self, count: int, line: int) -> int:
        self.lines[self._count] = line
        self._count += count
        return self._count - count
