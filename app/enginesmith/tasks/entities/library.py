"""Runs the token classifiers of transformers, with its pipeline as the judge."""

from collections.abc import Iterator, Mapping

import transformers

from enginesmith.tasks.exporting import Checkpoint, Example, LibraryModel
from enginesmith.tasks.published import PublishedModel
from enginesmith.tasks.text.library import TransformersText, asked_length
from enginesmith.tasks.text.spec import TEXT_INPUT
from enginesmith.tasks.text.varied import TEXTS

# Where a token's two best labels score closer than this, a right engine may pick either.
_CLEAR_LEAD = 0.05


def load(checkpoint: Checkpoint) -> LibraryModel | None:
    if not checkpoint.architecture.endswith("ForTokenClassification") or checkpoint.task == "embed":
        return None
    return _Tagger(checkpoint, transformers.AutoModelForTokenClassification)


class _Tagger(TransformersText):
    task = "entities"
    overridden_by = (*TransformersText.overridden_by, "labels")

    def examples(self, model: PublishedModel, options: Mapping[str, str]) -> Iterator[Example]:
        pipeline = transformers.pipeline(
            "token-classification",
            self.model,
            tokenizer=self.tokenizer,
            device="cpu",
            aggregation_strategy=options.get("aggregation", "simple").strip().lower(),
        )
        # The pipeline drops the end of a long text, which serving reads in further windows.
        length = asked_length(model, self.length)
        texts = [one for one in TEXTS if not length or len(self.tokenizer.encode(one)) <= length]
        leads = dict(zip(texts, map(self._least_lead, texts), strict=True))
        needed = min(_CLEAR_LEAD, max(leads.values(), default=0))
        texts = [text for text in texts if leads[text] >= needed]
        entities = [
            [
                {"label": one["entity_group"], "score": float(one["score"])}
                | {"start": int(one["start"]), "end": int(one["end"])}
                for one in pipeline(text)
            ]
            for text in texts
        ]
        yield {
            "request": {"inputs": {TEXT_INPUT: [*texts, ""]}},
            "reply": {"entities": [*entities, []]},
        }

    def _least_lead(self, text: str) -> float:
        """Returns by how much the best label leads, at the token where it leads least."""
        shares = self.run(self.tokenize([text], None))[0].softmax(-1).topk(2).values
        return float((shares[:, 0] - shares[:, 1]).min())
