"""Settles the longest text that a build takes, and adds a profile for it if the usual has none."""

from dataclasses import replace

from enginesmith.core.fixes import advise, joined, offer
from enginesmith.core.profiles import Range
from enginesmith.core.tensors import FREE
from enginesmith.doctor.profiles.planning import PlannedProfile
from enginesmith.doctor.profiles.prober import COST_CAP, Prober
from enginesmith.doctor.profiles.space import Spans, resized
from enginesmith.doctor.refusal import refusal
from enginesmith.doctor.subject import Recipe
from enginesmith.tasks.text.spec import TextModel

LONG_PROFILE = "long"
# Attention's memory grows with the square of a length, so long texts run few at a time.
_LONG_BATCH_TOKENS = 8192


class Lengths:
    def __init__(self, prober: Prober, recipe: Recipe, text: TextModel) -> None:
        self._prober, self._recipe, self._text = prober, recipe, text
        self._space, self._ids = prober.space, text.inputs["ids"]
        if self._space.batch_axes().get(self._ids):
            message = f"'{self._ids}' is [tokens, batch], and a tokenizer gives [batch, tokens]."
            fix = "Export it with the batch first."
            raise refusal("tokenizer_mismatch", message, fix, input=self._ids)
        axes = [(axis.input, axis.index) for axis in self._space.axes]
        # An input that the graph never reads is a dimension of its own, and must grow too.
        own = {axes.index((name, 1)) for name in text.inputs.values() if (name, 1) in axes}
        is_free = (self._ids, 1) in axes
        groups = [one for one in self._space.dimensions() if is_free and own.intersection(one)]
        self._places = [place for one in groups for place in one]
        tried = [self._range(planned, planned.spans) for planned in recipe.profiles]
        self.shortest = min(one.min[1] for one in tried)
        self._longest = max(one.max[1] for one in tried)

    @property
    def has_steps(self) -> bool:
        return any(self._space.structure.steps[place] > 1 for place in self._places)

    def settle(self, stated: int | None, fewest: int) -> int:
        """Returns the most tokens of a text. `fewest` is the number in the shortest one."""
        text = self._text
        if "mask" not in text.inputs and self.shortest > max(fewest, text.pad_length):
            raise refusal(
                "tokenizer_mismatch",
                f"The model takes at least {self.shortest} tokens, and has no attention_mask to "
                "hide the padding of shorter texts.",
                joined(
                    "Export it with that input, or with a free length.",
                    advise("If it was trained on padded rows, use {}.", pad_length=self.shortest),
                ),
                input=self._ids,
            )
        needed = max(stated or 0, text.pad_length)
        if needed > (longest := self._room()) and not self._reach(needed):
            option = "max_length" if needed == stated else "pad_length"
            raise refusal(
                "max_length_mismatch",
                f"{option} is {needed}, but the model and its profiles take {longest} tokens.",
                joined(
                    offer("Use {}.", **{option: longest}),
                    "If the model takes more, state a profile to match.",
                ),
            )
        length = min(stated or needed or longest, text.pad_length or needed or longest)
        if length < fewest:
            message = f"A length of {length} leaves no room for text beside the special tokens."
            raise refusal("max_length_mismatch", message, f"Allow at least {fewest}.")
        return length

    def _room(self) -> int:
        """Returns the longest that was tried, less any rows of positions that no token gets."""
        name = self._text.inputs.get("positions")
        bounds = next((spec.bounds for spec in self._space.specs if spec.name == name), None)
        if bounds is None:
            return self._longest
        return min(self._longest, bounds[1] + 1 - self._text.first_position)

    def _reach(self, length: int) -> bool:
        """Makes the engine take `length`, unless the model or a stated profile forbids it."""
        profiles, space, base = self._recipe.profiles, self._space, self._recipe.base
        if self._room() < self._longest:
            return False
        if any(self._range(one, one.published).max[1] == FREE for one in profiles):
            return True
        first = profiles[0]
        if base is None or not self._places or not set(self._places) <= set(first.chosen):
            return False
        step = max(space.structure.steps[place] for place in self._places)
        length = -(-length // step) * step
        floor = resized(base, space.batch, first.spans[space.batch[0]][0] if space.batch else 1)
        floor = space.moved(floor, self._places, self._longest + step)
        furthest = space.shrink(space.moved(floor, self._places, length), floor, COST_CAP)
        if self._prober.is_refused(floor) or self._prober.is_refused(furthest):
            return False
        spans = dict.fromkeys(self._places, (self.shortest, self._longest, length))
        for place in set(space.batch) & set(first.chosen):
            low, _, high = first.spans[place]
            spans[place] = (low, low, max(low, min(high, _LONG_BATCH_TOKENS // length)))
        profiles.append(replace(first.with_spans(space, spans), name=LONG_PROFILE))
        return True

    def _range(self, planned: PlannedProfile, spans: Spans) -> Range:
        return self._space.profile(planned.name, spans).inputs[self._ids]
