"""Reads the sizes that an exporter names by a formula, such as `2*h`, `s0 + 1` or `h*w`."""

import ast
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from enginesmith.doctor.profiles.base_sizes import guess
from enginesmith.doctor.profiles.prober import Prober
from enginesmith.doctor.profiles.space import Derived, Sizes, Space, corners, resized
from enginesmith.doctor.profiles.stated_profiles import Stated

_LONGEST_NAME = 120
_LARGEST_NUMBER = 2**20
_HIGHEST_POWER = 3
_SHORT_LENGTH = 16
_MOST_LENGTHS = 5


@dataclass(frozen=True)
class _Formula:
    """A factor times a sum or a product of symbols, plus a constant, and the whole rounded down."""

    symbols: tuple[str, ...]
    factor: Fraction
    constant: Fraction
    is_rounded: bool = False
    is_product: bool = False


def declared_rules(space: Space) -> list[Derived]:
    """Returns a rule for each axis whose name gives its size in terms of other axes."""
    formulas = {
        place: formula
        for place, axis in enumerate(space.axes)
        if (formula := _parse(axis.telling_name or ""))
    }
    # By symbol, the axis that stands for it: the symbol itself, or else its smallest multiple.
    roots: dict[str, int] = {}
    for place in sorted(formulas, key=lambda p: (formulas[p].factor, abs(formulas[p].constant))):
        if len(formulas[place].symbols) == 1 and not formulas[place].is_rounded:
            roots.setdefault(formulas[place].symbols[0], place)
    rules = []
    for place, formula in formulas.items():
        parts = tuple(roots[symbol] for symbol in formula.symbols if symbol in roots)
        # Optimum's "past_sequence_length + 1" is often untrue, so only runs say what a cache asks.
        is_open = (
            all(space.axes[p].role != "past" for p in parts) and not space.axes[place].required
        )
        if is_open and (numbers := _in_terms_of([formulas[part] for part in parts], formula)):
            role = space.axes[place].role
            rules.append(Derived(place, parts, *numbers, role, formula.is_product))
    return rules


def _unnamed_sum(prober: Prober) -> list[Derived]:
    """Finds a length that is the sum of two others, to which an exporter gave a name of its own."""
    space = prober.space
    lengths = space.dimensions("length")
    if not 3 <= len(lengths) <= _MOST_LENGTHS or space.of_role("past") or space.length_setters:
        return []
    alike = guess(space, (None,) * len(space.axes), _SHORT_LENGTH)
    if prober.works(alike):
        return []
    for total, first, second in itertools.permutations(lengths, 3):
        sizes = resized(resized(alike, first, _SHORT_LENGTH + 8), total, 2 * _SHORT_LENGTH + 8)
        if first < second and prober.works(sizes) and not prober.works(resized(sizes, second, 8)):
            return [Derived(place, (first[0], second[0]), 1, 0, 1, "length") for place in total]
    return []


def _in_terms_of(roots: list[_Formula], formula: _Formula) -> tuple[int, int, int] | None:
    """Finds the times, offset and divisor that give a formula from the sizes of these axes."""
    if len(roots) != len(formula.symbols) or formula in roots:
        return None
    if formula.is_product and not any(root.constant for root in roots):
        factor = formula.factor / math.prod(root.factor for root in roots)
    elif not formula.is_product and len({root.factor for root in roots}) == 1:
        factor = formula.factor / roots[0].factor
    else:
        return None
    constant = formula.constant - factor * sum(root.constant for root in roots)
    divisor = math.lcm(factor.denominator, constant.denominator)
    numbers = int(factor * divisor), int(constant * divisor), divisor
    return numbers if max(map(abs, numbers)) <= _LARGEST_NUMBER else None


def adopt_declared_rules(prober: Prober, profiles: Mapping[str, Stated]) -> dict[str, Stated]:
    """Believes the rules that no profile or sample contradicts. Returns the profiles, with the
    ranges that follow from them."""
    space = prober.space
    rules = declared_rules(space) or _unnamed_sum(prober)
    if prober.sample is not None:
        own = space.sizes_of(prober.sample)
        rules = [rule for rule in rules if rule.size(own) == own[rule.place]]
    rules = [
        rule
        for rule in rules
        if all(_keeps(rule, _with_roots([rule], stated)) for stated in profiles.values())
    ]
    space.derive(rules)
    return {name: _with_roots(rules, stated) for name, stated in profiles.items()}


def drop_unproved_rules(prober: Prober, base: Sizes) -> None:
    """Keeps the rules without which a run fails."""
    space = prober.space
    for name in dict.fromkeys(space.axes[rule.place].name for rule in space.structure.derived):
        rules = space.structure.derived
        places = [rule.place for rule in rules if space.axes[rule.place].name == name]
        space.derive([rule for rule in rules if rule.place not in places])
        size = base[places[0]]
        others = (other for other in (size // 2, 2 * size + 1) if other > 1)
        if not all(prober.works(resized(base, places, other)) for other in others):
            space.derive(rules)


def _with_roots(rules: Sequence[Derived], stated: Stated) -> Stated:
    spans = list(stated)
    for rule in rules:
        if (span := spans[rule.place]) and len(rule.parts) == 1 and not spans[rule.parts[0]]:
            low, best, high = map(rule.root_size, span)
            spans[rule.parts[0]] = (low, best, high)
    return tuple(spans)


def _keeps(rule: Derived, stated: Stated) -> bool:
    if stated[rule.place] is None:
        return True
    spans = tuple(span or (0, 0, 0) for span in stated)
    return all(rule.size(sizes) == sizes[rule.place] for sizes in corners(spans))


def _parse(name: str) -> _Formula | None:
    try:
        formula = _read(ast.parse(name.strip()[:_LONGEST_NAME], mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return None
    return formula if formula.symbols and formula.factor > 0 else None


def _read(node: ast.expr) -> _Formula:
    """Raises ValueError for what a `_Formula` cannot hold."""
    match node:
        case ast.Name(symbol):
            return _Formula((symbol,), Fraction(1), Fraction(0))
        case ast.Constant(int(number)):
            return _Formula((), Fraction(0), Fraction(number))
        case ast.UnaryOp(ast.USub(), operand):
            return _scaled(_read(operand), Fraction(-1))
        case ast.Call(ast.Name("floor"), [operand]):
            return replace(_read(operand), is_rounded=True)
        case ast.BinOp(left, ast.Add(), right):
            return _added(_read(left), _read(right))
        case ast.BinOp(left, ast.Sub(), right):
            return _added(_read(left), _scaled(_read(right), Fraction(-1)))
        case ast.BinOp(left, ast.Mult(), right):
            scalar, other = sorted((_read(left), _read(right)), key=lambda one: len(one.symbols))
            return _product(scalar, other) if scalar.symbols else _scaled(other, scalar.constant)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))) if 1 < power <= _HIGHEST_POWER:
            return _product(*[_read(base)] * power)
        case ast.BinOp(left, ast.Div(), right):
            return _scaled(_read(left), 1 / _number(_read(right)))
        case ast.BinOp(left, ast.FloorDiv(), right):
            exact = replace(_read(left), is_rounded=False)
            return replace(_scaled(exact, 1 / _number(_read(right))), is_rounded=True)
    raise ValueError


def _number(formula: _Formula) -> Fraction:
    if formula.symbols:
        raise ValueError
    return formula.constant


def _scaled(formula: _Formula, number: Fraction) -> _Formula:
    if formula.is_rounded:
        raise ValueError
    return replace(formula, factor=formula.factor * number, constant=formula.constant * number)


def _product(*terms: _Formula) -> _Formula:
    """Takes `h//16` for `h/16`. Runs then find that only multiples of 16 fit the rule."""
    if any(term.constant or (len(term.symbols) > 1 and not term.is_product) for term in terms):
        raise ValueError
    symbols = tuple(symbol for term in terms for symbol in term.symbols)
    factor = math.prod((term.factor for term in terms), start=Fraction(1))
    return _Formula(symbols, factor, Fraction(0), is_product=True)


def _added(left: _Formula, right: _Formula) -> _Formula:
    is_rounded = left.is_rounded or right.is_rounded
    is_product = left.is_product or right.is_product
    if left.symbols and right.symbols and (is_rounded or is_product or left.factor != right.factor):
        raise ValueError
    factor = left.factor if left.symbols else right.factor
    return _Formula(
        left.symbols + right.symbols, factor, left.constant + right.constant, is_rounded, is_product
    )
