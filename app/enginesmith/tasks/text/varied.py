"""Texts that show any difference between two ways to prepare them."""

from typing import Any

# Tokenizers differ in letter case, accents, digits, spaces, other scripts and unknown words.
TEXTS = (
    "A small cat sat on the road.",
    "How long does it take to bake a loaf of rye bread?",
    "Maria Okafor left Siemens in Berlin for the United Nations in New York.",
    "THE SERVICE WAS SLOW, and the food wasn't good either!",
    "Order no. 48213 costs $1,299.50 and ships on 2024-03-07.",
    "Crème brûlée à São Paulo, Grüße aus Köln",
    "Быстрая собака. 今天天气很好。 مرحبا 🐈",
    "def add(a, b):\n\treturn a  +  b",
    "dog",
)
# It shows where a text is cut. No two of its sentences are alike.
_LONG_TEXT = " ".join(f"{TEXTS[n % 5]} ({n})" for n in range(48))


def varied_texts(are_pairs: bool, with_empty: bool = False) -> list[list[Any]]:
    """Returns the texts of two requests: many short ones, and a long one."""
    texts: list[Any] = [*TEXTS, *[""] * with_empty, _LONG_TEXT]
    if are_pairs:
        texts = [[TEXTS[n // 2], text] for n, text in enumerate(texts)]
    return [texts[:-1], texts[-1:]]
