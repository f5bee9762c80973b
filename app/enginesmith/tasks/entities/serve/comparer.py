"""Says how two lists of entities compare."""

import math
from typing import Any

from enginesmith.tasks.comparing import Agreement, Item, Leeway, first_difference, match_sets
from enginesmith.tasks.text.serve.comparer import TextComparer


class EntityComparer(TextComparer):
    # A token whose two best labels nearly tie may join an entity, or leave it.
    stray_share = 0.02

    def compare_row(self, expected: Any, actual: Any, leeway: Leeway) -> Agreement:
        slack = math.inf if leeway.tolerance is None else leeway.tolerance

        def likeness(wanted: Item, found: Item) -> float:
            return all(wanted[key] == found[key] for key in ("start", "end") if key in wanted)

        def difference(wanted: Item, found: Item) -> str | None:
            return first_difference(wanted, found, slack)

        return match_sets(expected, actual, likeness, difference, is_marginal=lambda _: False)
