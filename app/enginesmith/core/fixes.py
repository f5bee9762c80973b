"""Says what to do about a problem, in sentences that hold their options as data.

    joined("Export it with that axis dynamic.", offer("Or use {}.", fallback=True))

A fix that names no option is a plain string.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class NamedOption:
    """An option that a sentence names. A value that starts with @ is the name of a file."""

    name: str
    value: str
    # True if a rebuild with this value, and nothing more, follows the fix.
    offered: bool = False

    def __str__(self) -> str:
        """Spells the option as a field of an upload's form."""
        field = f"{self.name}={self.value}"
        return f"-F {field}" if self.value.startswith("@") else field


Part = str | NamedOption
Sentence = tuple[Part, ...]


@dataclass(frozen=True)
class Fix:
    sentences: tuple[Sentence, ...]

    def __str__(self) -> str:
        return "".join(map(str, self.parts()))

    def parts(self) -> Iterator[Part]:
        """Yields the words and options in order, for each client to spell in its own way."""
        for index, sentence in enumerate(self.sentences):
            yield from (" ", *sentence) if index else sentence

    def rebuild_options(self) -> dict[str, str]:
        """Returns the first offer as the body of a rebuild. Later offers are its alternatives."""
        return next(filter(None, map(_offered, self.sentences)), {})

    def keeping(self, can_help: Callable[[dict[str, str]], bool]) -> "Fix | None":
        """Leaves out each sentence whose offered options cannot help."""
        kept = [one for one in self.sentences if not _offered(one) or can_help(_offered(one))]
        if not kept:
            return None
        (opening, *rest), *others = kept
        if isinstance(opening, str) and opening.startswith("Or "):
            opening = opening[3:4].upper() + opening[4:]
        return Fix(((opening, *rest), *others))


def offer(sentence: str, /, **options: object) -> Fix:
    """Offers a rebuild with `options`, each of which takes the place of a {} in `sentence`.

    A rebuild replaces an option as a whole, so `profiles` must hold all of them. A build leaves
    out an offer that cannot help it, so the rest of the fix must read well without the sentence.
    """
    return _one_sentence(sentence, options, offered=True)


def advise(sentence: str, /, **options: object) -> Fix:
    """Names options, as `offer` does, where the user must also bring a file or make a choice.

    A tuple of values fills one {} for each.
    """
    return _one_sentence(sentence, options, offered=False)


def joined(*fixes: Fix | str | None) -> Fix:
    """Puts fixes one after the other. Names from a model go in a plain string of their own."""
    sentences: list[Sentence] = []
    for fix in filter(None, fixes):
        sentences += fix.sentences if isinstance(fix, Fix) else [(fix,)]
    return Fix(tuple(sentences))


def _one_sentence(sentence: str, options: Mapping[str, object], offered: bool) -> Fix:
    named = [
        NamedOption(name, _as_form_value(value), offered)
        for name, given in options.items()
        for value in (given if isinstance(given, tuple) else (given,))
    ]
    opening, *pieces = sentence.split("{}")
    parts: list[Part] = [opening]
    for option, piece in zip(named, pieces, strict=True):
        parts += (option, piece)
    return Fix((tuple(filter(None, parts)),))


def _as_form_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _offered(sentence: Sentence) -> dict[str, str]:
    return {one.name: one.value for one in sentence if isinstance(one, NamedOption) and one.offered}
