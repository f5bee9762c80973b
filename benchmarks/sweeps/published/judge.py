"""Judges an answer by what it is. Shares nothing with the service's own verification."""

from functools import partial

import numpy as np

# The largest error that counts as right, by default and in fp16. A GPU multiplies fp32 as TF32.
LIMITS = {
    "vectors": (0.02, 0.05),
    # Activations are rounded to 8 bits, so the least difference moves one by a whole step.
    "quantized vectors": (0.2, 0.2),
    "logits": (0.03, 0.06),
    "scores": (0.02, 0.05),
    "probabilities": (0.05, 0.1),
    "map": (0.05, 0.1),
    "labels": (0, 0),
    "detections": (0.1, 0.2),
    "random sound": (0, 0),
}
# Rounding alone, emulated on a CPU, moves single steps of a line of text by 0.26, single frames
# of Whisper by 0.2 and a squeezed page's map by 0.022. So this share of vectors may stray.
STRAYS = 0.01
# How far a detection's score may move, as a share of it.
SCORE_SLACK = 0.03


class Wrong(Exception):
    """Wrong in a way that has no size."""


def judge(model, answer, reference, fp16):
    """Returns the worst error as (its share of its limit, itself, its output)."""
    if missing := reference.keys() - answer.keys():
        raise Wrong(f"the reply lacks {sorted(missing)}")
    for name, right in reference.items():
        if (got := answer[name]).dtype.kind != right.dtype.kind:
            raise Wrong(f"{name} is {got.dtype}, not {right.dtype}")
        if got.dtype.kind == "f" and not np.isfinite(got).all():
            raise Wrong(f"{name} is not finite")
    if model.kind == "detections":
        error = _unmatched(answer, reference)
        return error / LIMITS[model.kind][fp16], error, "detections"
    errors = []
    for name, right in reference.items():
        kind, got = model.other_kinds.get(name, model.kind), answer[name]
        if kind != "random sound" and got.shape != right.shape:
            raise Wrong(f"{name} has the shape {got.shape}, not {right.shape}")
        try:
            error, limit = float(_MEASURES[kind](got, right)), LIMITS[kind][fp16]
        except Wrong as wrong:
            raise Wrong(f"in {name}, {wrong}") from None
        errors.append((error / limit if limit else 0.0, error, name))
    return max(errors)


def gaps(answer, reference):
    """Describes how each output differs, for a reader who cannot run the model again."""
    described = {}
    for name, right in reference.items():
        got = answer.get(name)
        if got is None or got.shape != right.shape or not right.size or right.dtype.kind != "f":
            described[name] = f"{getattr(got, 'shape', 'absent')} for {right.shape}"
        else:
            gap = np.abs(got - right)
            worst = tuple(map(int, np.unravel_index(gap.argmax(), gap.shape)))
            described[name] = (
                f"{got[worst]:.4g} for {right[worst]:.4g} at {worst} of {right.shape}. The mean "
                f"gap is {gap.mean():.2g}, and the mean size {np.abs(right).mean():.2g}."
            )
    return described


def _distances(got, right):
    """Of each vector, as a share of its length. A row of zeros gives 1."""
    lengths = np.linalg.norm(right, axis=-1)
    return np.linalg.norm(got - right, axis=-1) / np.maximum(lengths, 0.1 * lengths.mean())


def _without_strays(errors):
    """The largest of the rest. Of fewer than 100, none is left out."""
    return np.sort(errors, axis=None)[-1 - int(errors.size * STRAYS)]


def _vectors(got, right, stray=0.25):
    """The distance of the whole. Rounding moves single vectors more, but few by `stray`."""
    distances = _distances(got, right)
    if _without_strays(distances) > stray or distances.max() > 0.9:
        raise Wrong(f"a vector is off by {distances.max():.2g} of its length")
    return np.linalg.norm(got - right) / np.linalg.norm(right)


def _same_top_class(got, right, near_tie):
    picked = np.take_along_axis(right, got.argmax(-1)[..., None], -1)
    if _without_strays(right.max(-1, keepdims=True) - picked - near_tie) > 0:
        raise Wrong("the top class differs")


def _logits(got, right):
    """A softmax ignores a row's mean, which in a language model dwarfs the rest."""
    got, right = (values - values.mean(-1, keepdims=True) for values in (got, right))
    _same_top_class(got, right, 0.02 * right.max(-1, keepdims=True))
    return _distances(got, right).max()


def _scores(got, right):
    return np.abs(got - right).max() / max(np.abs(right).max(), 1)


def _probabilities(got, right):
    _same_top_class(got, right, 0.1)
    return _without_strays(np.abs(got - right).max(-1))


def _map(got, right):
    """The probability that moved, as a share of the marked area, or of 1% of an empty picture."""
    moved, marked = (a.reshape(len(a), -1).mean(1) for a in (np.abs(got - right), right))
    return (moved / np.maximum(marked, 0.01)).max()


def _labels(got, right):
    if (got != right).any():
        raise Wrong("a label differs")
    return 0


def _random_sound(got, right):
    if got.shape[:-1] != right.shape[:-1] or not 0.5 < got.shape[-1] / right.shape[-1] < 2:
        raise Wrong(f"the sound has the shape {got.shape}, where {right.shape} is usual")
    if not 1 / 3 < got.std() / right.std() < 3:
        raise Wrong(f"the sound's level is {got.std():.2g}, where {right.std():.2g} is usual")
    return 0


def _unmatched(answer, reference):
    """The share of either side's detections that the other lacks, in any order."""
    if len({len(answer[name]) for name in reference}) > 1 or not len(answer["scores"]):
        raise Wrong(f"the detections have the shapes {[answer[n].shape for n in reference]}")
    ours, theirs = answer["boxes"][:, None], reference["boxes"][None]
    sides = (theirs[..., 2:] - theirs[..., :2]).max(-1)
    same = (
        (np.abs(ours - theirs).max(-1) <= 1 + 0.05 * sides)
        & (answer["labels"][:, None] == reference["labels"])
        & np.isclose(answer["scores"][:, None], reference["scores"], rtol=SCORE_SLACK)
    )
    # A detection near the last one that is kept may fall on either side of the cut.
    clear = reference["scores"].min() * (1 + SCORE_SLACK)
    found = same.any(1)[answer["scores"] > clear], same.any(0)[reference["scores"] > clear]
    return float(max(1 - side.mean() if side.size else 1 for side in found))


_MEASURES = {
    "vectors": _vectors,
    "quantized vectors": partial(_vectors, stray=0.5),
    "logits": _logits,
    "scores": _scores,
    "probabilities": _probabilities,
    "map": _map,
    "labels": _labels,
    "random sound": _random_sound,
}
