"""The folder that `prepare` fills, and how answers compare with the judges' in it."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
LONGEST_SHORT_CLIP = 30


@dataclass(frozen=True)
class Prepared:
    path: Path

    @property
    def whisper_weights(self):
        return self.path / "whisper-tiny"

    @cached_property
    def judged(self):
        """What each page and clip holds, by its judge, and the lines that were drawn."""
        return json.loads((self.path / "judged.json").read_text())

    def files(self, kind):
        return {name: (self.path / kind / name).read_bytes() for name in self.judged[kind]}

    def office_pages(self):
        return {name: file for name, file in self.files("pages").items() if "office" in name}

    def timed_clips(self):
        return dict(list(self.files("clips").items())[:3])

    def short_clips(self):
        return {
            name: file
            for name, file in self.files("clips").items()
            if self.judged["clips"][name]["seconds"] <= LONGEST_SHORT_CLIP
        }

    def compare_pages(self, answers):
        """Counts lines. A line is *right* if it is one that was drawn, to the letter."""
        counts = Counter()
        for name, answer in answers.items():
            judged = self.judged["pages"][name]
            ours, theirs, drawn = map(Counter, (answer["text"], judged["text"], judged["drawn"]))
            counts.update(
                pages=1,
                lines=ours.total(),
                judge_lines=theirs.total(),
                same_text=(ours & theirs).total(),
                same_box=sum(_is_among(box, answer["boxes"]) for box in judged["boxes"]),
                drawn=drawn.total(),
                right=(ours & drawn).total(),
                judge_right=(theirs & drawn).total(),
                only_judge_right=((theirs & drawn) - ours).total(),
            )
        agrees = counts["only_judge_right"] <= 0.02 * counts["judge_right"]
        return {**counts, "agrees": agrees and counts["same_text"] >= 0.85 * counts["judge_lines"]}

    def compare_clips(self, answers):
        clips = self.judged["clips"]
        differing = {name: text for name, text in answers.items() if text != clips[name]["text"]}
        return {"clips": len(answers), "differing": differing, "agrees": not differing}


def _is_among(box, boxes):
    return any(max(map(math.dist, box, other)) <= 2 for other in boxes)
