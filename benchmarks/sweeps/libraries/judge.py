"""Asks the service a case's questions, and measures how far its answers are from the library's.

A question is JSON: its `kind`, what to send, and the `right` answer. No code of the service's own
comparisons is used. An error of 1 is the most that a right answer may have.
"""

import numpy as np

from enginesmith.tasks.detection.run_lengths import mask_pixels

# As shares of how far the answers to different inputs lie from their mean. A seeded model's
# answers are all much alike, so that a cosine near 1 would prove nothing.
TEXT_LIMIT, PICTURE_LIMIT = 0.02, 0.05
SCORE_LIMIT = 0.02
# As a share of the picture's longer side.
PLACE_LIMIT = 0.01
# As a share of the pixels that either mask covers.
MASK_LIMIT = 0.05


class Wrong(Exception):
    pass


def judge(http, name, question):
    """Returns the error, as a share of its limit."""

    def post(path, **body):
        reply = http.post(path, json=body, timeout=300)
        if not reply.is_success:
            raise Wrong(f"{path} gave {reply.status_code}: {reply.text[:300]}")
        return reply.json()

    return _KINDS[question["kind"]](post, name, question)


def _embed(post, name, question):
    reply = post("/v1/embeddings", model=name, input=question["texts"], **question["asked"])
    return _distance([row["embedding"] for row in reply["data"]], question["right"]) / TEXT_LIMIT


def _rerank(post, name, question):
    reply = post("/v1/rerank", model=name, query=question["query"], documents=question["texts"])
    scores = {row["index"]: row["relevance_score"] for row in reply["results"]}
    return _distance([scores[n] for n in sorted(scores)], question["right"]) / TEXT_LIMIT


def _classify(post, name, question):
    inputs = [[text] for text in question["texts"]]
    rows = post(f"/tei/{name}/predict", inputs=inputs, truncate=True)
    given, right = ([_by_label(row) for row in one] for one in (rows, question["right"]))
    if list(given[0]) != list(right[0]):
        raise Wrong(f"The labels are {list(given[0])}, not {list(right[0])}.")
    return _distance(*([list(row.values()) for row in one] for one in (given, right))) / TEXT_LIMIT


def _entities(post, name, question):
    rows, errors = post("/infer", model=name, inputs={"text": question["texts"]})["entities"], [0]
    for given, right in zip(rows, question["right"], strict=True):
        spans = [[(e["label"], e["start"], e["end"]) for e in one] for one in (given, right)]
        if spans[0] != spans[1]:
            raise Wrong(f"The entities are {spans[0][:8]}, not {spans[1][:8]}.")
        errors += [abs(a["score"] - b["score"]) for a, b in zip(given, right, strict=True)]
    return max(errors) / SCORE_LIMIT


def _picture(post, name, question):
    replies = (post("/infer", model=name, inputs={question["input"]: p}) for p in question["sent"])
    rows = [reply["outputs"][question["output"]]["data"][0] for reply in replies]
    return _distance(rows, question["right"]) / PICTURE_LIMIT


def _detect(post, name, question):
    """Each box that is clearly over the threshold, in either answer, must be in the other."""
    inputs, threshold = {question["input"]: question["sent"]}, question["threshold"]
    reply = post("/infer", model=name, inputs=inputs, threshold=threshold, **question["asked"])
    (given,), right, side = reply["detections"], question["right"], question["side"]
    if not given:
        raise Wrong(f"It finds nothing, where the library finds {len(right)} objects.")
    errors = [
        min(_box_error(one, other, side) for other in others)
        for ones, others in ((given, right), (right, given))
        for one in ones
        if one["score"] > threshold + SCORE_LIMIT or one is ones[0]
    ]
    return max(errors)


def _box_error(one, other, side):
    if one["index"] != other["index"]:
        return 1000.0
    errors = [abs(one["score"] - other["score"]) / SCORE_LIMIT]
    for key in {*one, *other} & {"box", "keypoints"}:
        errors.append(np.abs(np.subtract(one[key], other[key])).max() / side / PLACE_LIMIT)
    if "angle" in one | other:
        errors.append(abs(one["angle"] - other["angle"]) / SCORE_LIMIT)
    if "mask" in one | other:
        ours, theirs = mask_pixels(one["mask"]), mask_pixels(other["mask"])
        errors.append((ours != theirs).sum() / max((ours | theirs).sum(), side) / MASK_LIMIT)
    return float(max(errors))


def _by_label(row):
    return dict(sorted((one["label"], one["score"]) for one in row))


def _distance(given, right):
    given, right = (np.array(rows).reshape(len(rows), -1) for rows in (given, right))
    if given.shape != right.shape:
        raise Wrong(f"The answers have the shape {given.shape}, not {right.shape}.")
    spread = np.linalg.norm(right - right.mean(0), axis=1).mean()
    return float(np.linalg.norm(given - right, axis=1).max() / spread)


_KINDS = {
    "embed": _embed,
    "rerank": _rerank,
    "classify": _classify,
    "entities": _entities,
    "picture": _picture,
    "detect": _detect,
}
