"""Makes the steps of a greedy decoding, which are too large to store as requests."""

import numpy as np

MOST_STEPS = 40


def as_pasts(outputs):
    """Returns a step's caches under the names that the next step takes."""
    return {
        name.replace("present", "past_key_values"): array
        for name, array in outputs.items()
        if name.startswith("present")
    }


def steps(first_request, first_answer, answer, end_token):
    """Yields each later step's request and its answer, until every row has ended."""
    kept = {name: array for name, array in first_request.items() if name.endswith("mask")}
    outputs, has_ended = first_answer, False
    for _ in range(MOST_STEPS):
        tokens = outputs["logits"][:, -1:].argmax(-1)
        has_ended = has_ended | (tokens == end_token)
        if np.all(has_ended):
            return
        kept = kept | as_pasts(outputs)
        request = {"input_ids": tokens, **kept}
        outputs = answer(request)
        yield request, outputs


def continued(request, last_answer):
    """Puts the service's own caches into the step after `last_answer`, so that errors add up."""
    pasts = as_pasts(last_answer)
    follows = all(name in request and request[name].shape == a.shape for name, a in pasts.items())
    return request | pasts if follows else request
