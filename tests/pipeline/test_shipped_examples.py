"""The OCR and Whisper examples, deployed by their guides' commands on tiny models."""

import io
import json
import re
import runpy
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw

from tests.support.packages import require
from tests.support.pipeline_examples import write_ocr_models, write_whisper_models
from tests.support.programs import ROOT
from tests.support.service import Service, refusal
from tests.test_docs import run

COLOURS = {"R": "#f00", "G": "#0f0", "B": "#00f", "-": "#000"}
# Each line's letters, its top left corner, and by how many degrees it is turned.
LINES = [
    ("RG-GB", (40, 40), 0),
    ("BR", (500, 44), 0),
    ("RGB" * 8, (40, 150), 0),
    ("RBG", (40, 260), 180),
    ("GB", (40, 370), 180),
    ("RGRB", (600, 450), -90),
]
TEXT = ["RGGB", "BR", "RGB" * 8, "RBG", "GB", "RGRB"]
LETTER, LINE_HEIGHT = 30, 20


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder, hidden = tmp_path_factory.mktemp("service"), {"CUDA_VISIBLE_DEVICES": ""}
    with Service(folder, pipelines=True, environment=hidden) as running:
        yield running


def follow_guide(service, folder, example, write_models, files):
    """Runs the guide's commands from the deployment on, and returns what the last one prints."""
    source, made = ROOT / "examples" / example, shutil.ignore_patterns("*.onnx", "*.json")
    copy = shutil.copytree(source, folder / "examples" / example, ignore=made)
    write_models(copy)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    commands = re.findall(r"^(?:enginesmith|curl) .*", (copy / "README.md").read_text(), re.M)
    for command in commands:
        done = run(command, service, folder)
        assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def draw_page(background="white"):
    page = Image.new("RGBA", (800, 736), background)
    for letters, corner, degrees in LINES:
        line = Image.new("RGB", (LETTER * len(letters), LINE_HEIGHT))
        for index, letter in enumerate(letters):
            area = (LETTER * index, 0, LETTER * (index + 1) - 1, LINE_HEIGHT - 7)
            ImageDraw.Draw(line).rectangle(area, COLOURS[letter])
        page.paste(line.rotate(degrees, expand=True), corner)
    return page


def saved(picture, kind="PNG", **options):
    stream = io.BytesIO()
    picture.save(stream, kind, **options)
    return stream.getvalue()


@pytest.fixture(scope="module")
def first_page(service, tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("ocr"), {"scan.png": saved(draw_page())}
    return json.loads(follow_guide(service, folder, "ocr", write_ocr_models, files))["outputs"]


@pytest.fixture
def read(service, first_page):
    return lambda file: service.http.post("/infer", data={"model": "ocr"}, files={"page": file})


def centres(outputs):
    return np.mean(outputs["boxes"]["data"], axis=1)


def test_lines_come_in_reading_order_whichever_way_they_are_turned(service, first_page):
    assert first_page["text"]["data"] == TEXT
    assert min(first_page["scores"]["data"]) > 0.9
    for (letters, corner, degrees), box in zip(LINES, first_page["boxes"]["data"], strict=True):
        size = np.array([LETTER * len(letters), LINE_HEIGHT])[:: -1 if degrees == -90 else 1]
        margins = np.array([corner, box[2]]) - [box[0], corner + size]
        assert margins.min() > 5
        assert margins.max() < LINE_HEIGHT


def test_only_a_doubtful_line_is_read_twice(service, read):
    def lines_read():
        (stats,) = service.http.get("/v2/models/ocr-recognizer/stats").json()["model_stats"]
        return stats["inference_count"]

    before = lines_read()
    assert read(saved(draw_page())).is_success
    assert lines_read() - before == len(LINES) + 1


def test_a_page_is_read_however_it_was_saved(read, first_page):
    page, exif = draw_page().convert("RGB"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for file, scale in [
        (saved(draw_page((0, 0, 0, 0))), 1),
        (saved(page.rotate(90, expand=True), "JPEG", exif=exif, quality=95), 1),
        (saved(page.convert("P"), "GIF"), 1),
        (saved(page.resize((2400, 2208), Image.NEAREST)), 3),
        (saved(page.resize((400, 368), Image.NEAREST)), 0.5),
    ]:
        outputs = read(file).json()["outputs"]
        assert outputs["text"]["data"] == TEXT
        assert centres(outputs) / scale == pytest.approx(centres(first_page), abs=3)


@pytest.mark.parametrize("size", [(300, 200), (1, 1), (9000, 2)])
def test_a_blank_page_has_no_lines(read, size):
    outputs = read(saved(Image.new("I;16", size, 60_000))).json()["outputs"]
    assert (outputs["text"]["data"], outputs["boxes"]["shape"]) == ([], [0, 4, 2])


@pytest.mark.parametrize("file", [b"%PDF-1.7", saved(draw_page())[:500]], ids=["pdf", "cut"])
def test_what_is_no_picture_is_refused(read, file):
    assert "'page' must be a picture" in refusal(read(file), 422)


def record(words, kind="WAV", rate=16_000, channels=1):
    """Returns a file with five seconds of a tone for each word, in its last channel alone."""
    times = np.arange(5 * rate) / rate
    sound = np.zeros((len(words.split()), len(times), channels))
    for slot, word in zip(sound, words.split(), strict=True):
        slot[:, -1] = 0.5 * np.sin(2 * np.pi * {"low": 1200, "high": 2000}[word] * times)
    stream = io.BytesIO()
    require("soundfile").write(stream, sound.reshape(-1, channels), rate, format=kind)
    return stream.getvalue()


@pytest.fixture(scope="module")
def first_events(service, tmp_path_factory):
    files = {"talk.mp3": record("low high high", "MP3", 44_100, 2)}
    folder = tmp_path_factory.mktemp("whisper")
    printed = follow_guide(service, folder, "whisper", write_whisper_models, files)
    return [json.loads(data) for data in re.findall("^data: (.*)", printed, re.M)]


@pytest.fixture
def hear(service, first_events):
    def send(file, **fields):
        data = {"model": "whisper", **fields}
        return service.http.post("/infer", data=data, files={"audio": file})

    return send


def transcript(response):
    assert response.is_success, response.text
    return "".join(response.json()["outputs"]["text"]["data"]).strip()


def test_each_word_is_an_event(first_events):
    pieces = [event["outputs"]["text"]["data"] for event in first_events]
    assert pieces == [[" low"], [" high"], [" high"]]


@pytest.mark.parametrize("form", [("WAV", 8000, 1), ("FLAC", 48_000, 6), ("MP3", 22_050, 1)])
def test_any_rate_and_channels_give_the_same_words(hear, form):
    assert transcript(hear(record("high low", *form))) == "high low"


@pytest.mark.parametrize("count", [6, 7, 13])
def test_no_word_is_lost_or_doubled_where_windows_meet(hear, count):
    words = " ".join(np.random.default_rng(count).choice(["low", "high"], count))
    assert transcript(hear(record(words))) == words


def test_an_mp3_is_read_without_damage(tmp_path):
    write_whisper_models(tmp_path)
    whisper = runpy.run_path(shutil.copy(ROOT / "examples" / "whisper" / "whisper.py", tmp_path))
    soundfile, path = require("soundfile"), tmp_path / "noise.mp3"
    loudness = np.sin(np.arange(160_000) / 900).clip(0)
    soundfile.write(path, np.random.default_rng(0).normal(0, 0.1 * loudness), 16_000)
    samples = whisper["read_sound"](path.read_bytes())
    assert np.abs(samples - soundfile.read(path)[0]).max() < 1e-5


def test_a_language_may_be_stated(hear):
    assert transcript(hear(record("low high"), language=" DE ")) == "tief hoch"
    assert "one of: de, en" in refusal(hear(record("low"), language="German"), 422)


def test_silence_has_no_text(hear):
    stream = io.BytesIO()
    require("soundfile").write(stream, np.zeros(100), 44_100, format="WAV")
    assert transcript(hear(stream.getvalue())) == ""


def test_what_is_no_sound_or_too_long_is_refused(hear):
    assert "WAV, MP3, FLAC" in refusal(hear(saved(draw_page())), 422)
    assert "holds no sound" in refusal(hear(record("")), 422)
    stream = io.BytesIO()
    require("soundfile").write(stream, np.zeros(3601 * 100), 100, format="WAV")
    assert "over 3600 seconds" in refusal(hear(stream.getvalue()), 422)
