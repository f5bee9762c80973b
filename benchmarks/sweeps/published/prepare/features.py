"""Models of bytes, tables and strings. Each function writes its model, and returns its requests."""

import inspect
import json
from pathlib import Path

import numpy as np
import skimage.data
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.datasets import load_wine
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

from benchmarks.sweeps.published.prepare.sources import wheel
from benchmarks.sweeps.published.prepare.text import PARAGRAPH, SENTENCES


def magika(path):
    """It takes a file's first and last bytes."""
    package, folder = wheel("magika==1.0.3"), "magika/models/standard_v3_3"
    path.write_bytes(package.read(f"{folder}/model.onnx"))
    settings = package.read(f"{folder}/config.min.json")
    size, fill = (json.loads(settings)[key] for key in ("beg_size", "padding_token"))
    pictures = [Path(skimage.data.data_dir, name) for name in ("coffee.png", "rocket.jpg")]
    files = [inspect.getsource(json).encode(), PARAGRAPH.encode(), settings]
    files += [file.read_bytes() for file in (*pictures, path, Path(package.filename))]
    rows = np.full((len(files), 2 * size), fill, np.int32)
    for row, content in zip(rows, files, strict=True):
        head, tail = list(content.lstrip()[:size]), list(content.rstrip()[-size:])
        row[: len(head)], row[-len(tail) :] = head, tail
    return [{"bytes": some} for some in (rows[:1], rows[1:2], rows[2:5], rows)]


def sklearn_forest(path):
    wine = load_wine()
    features, names = wine.data.astype(np.float32), wine.target_names[wine.target]
    known, new, classes, _ = train_test_split(features, names, random_state=0)
    forest = RandomForestClassifier(random_state=0).fit(known, classes)
    path.write_bytes(to_onnx(forest, known[:1]).SerializeToString())
    return [{"X": some} for some in (new[:1], new[1:2], new[2:7], new[7:39])]


def sklearn_text(path):
    """Tells lines of prose from lines of code."""
    prose = [line for line in json.__doc__.splitlines() if line[:1].isalpha()] + SENTENCES[:4]
    code = [line.strip() for line in inspect.getsource(json.scanner).splitlines() if line.strip()]
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression(class_weight="balanced"))
    pipeline.fit(prose + code, ["prose"] * len(prose) + ["code"] * len(code))
    # The default locale, en_US, is missing from most servers.
    options = {TfidfVectorizer: {"locale": "C.UTF-8"}}
    model = to_onnx(pipeline, initial_types=[("text", StringTensorType([None]))], options=options)
    path.write_bytes(model.SerializeToString())
    batches = (SENTENCES[4:5], code[10:11], ["Café crème, s'il vous plaît.", code[20]], SENTENCES)
    return [{"text": np.array(texts)} for texts in batches]
