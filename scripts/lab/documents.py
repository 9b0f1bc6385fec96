"""Long prompts for benchmarks, cut from this project's manual."""

from bisect import bisect_right
from collections.abc import Callable
from pathlib import Path

from draftline.errors import InputError

_PAGES = ("usage", "how-it-works", "models", "batch", "python", "serve", "devices", "structured", "chat")
QUESTIONS = (
    "Explain in several paragraphs what this program is for, and who would want to use it.",
    "Write a long and critical review of this manual.",
    "Write a detailed plan for a one-hour lesson that teaches this program to beginners.",
    "Which features does this program lack? Describe five, and say why each would help.",
    "Write a long letter that persuades a colleague to try this program.",
)


def asking(document: str, question: str) -> str:
    return f"Here is part of a manual.\n\n{document}\n\n{question}"


def document_of(tokens: int, count_tokens: Callable[[str], int]) -> str:
    """Returns a document that makes a prompt of about that many tokens, with a question and the template."""
    folder = Path(__file__).resolve().parents[2] / "docs"
    text = "\n".join((folder / f"{page}.md").read_text(encoding="utf-8") for page in _PAGES)
    end = bisect_right(
        range(1, len(text)), tokens, key=lambda n: count_tokens(asking(text[:n], QUESTIONS[0]))
    )
    if end == len(text) - 1:
        raise InputError(f"The manual has fewer than {tokens:,} tokens: ask for a shorter prompt.")
    return text[:end]
