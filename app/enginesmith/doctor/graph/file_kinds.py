"""Names a file that is not ONNX, from its first bytes."""

import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from pathlib import Path

from enginesmith.doctor.refusal import Refusal, refusal

MAX_MODEL_BYTES = 2**31 - 1

_HEAD_BYTES = 2**18
_TORCH = "Load it in PyTorch and export it: torch.onnx.export(model, (example,), 'model.onnx')."
_EXPORT = (
    "Give the model's whole folder or repository to the command line, which exports it: "
    "pip install 'enginesmith[export]' && enginesmith upload FOLDER"
)
_TF2ONNX = "Convert it to ONNX: python -m tf2onnx.convert {} --output model.onnx"
_UNPACK = "Unpack it, and upload the .onnx file inside, with any external weights as 'data'."
_AGAIN = "Download or export it again, and compare its size with the source's."
_PLAN = re.compile(rb"[a-z]trt")
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!")
_PICTURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"%PDF", b"RIFF")
# The fields of ModelProto that hold a number, and those that hold text or a message.
_NUMBER_FIELDS = {1, 5}
_SIZED_FIELDS = {2, 3, 4, 6, 7, 8, 14, 20, 25, 26}
_MAX_FIELDS = 10_000


def check_kind(path: Path) -> None:
    """Raises Refusal unless the file may be a whole ONNX model."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if found := _text_kind(head) or _binary_kind(head) or _protobuf_kind(head):
        raise found
    size = path.stat().st_size
    if (needed := _claimed_size(path)) > size:
        message = f"The file is truncated: it starts as ONNX, but has {size} bytes"
        raise refusal("truncated_file", f"{message} and needs at least {needed}.", _AGAIN)
    if size > MAX_MODEL_BYTES:
        raise refusal(
            "model_too_large",
            f"The file has {size} bytes, and one ONNX file holds at most 2 GiB.",
            "Save it with onnx.save(model, 'model.onnx', save_as_external_data=True), "
            "and upload the weights as 'data'.",
        )


def is_lfs_pointer(head: bytes) -> bool:
    return _as_text(head).startswith(("version https://git-lfs", "version https://hawser"))


def not_onnx(kind: str, fix: str, code: str = "not_onnx") -> Refusal:
    return refusal(code, f"The file is {kind}, not an ONNX model.", fix)


def _as_text(head: bytes) -> str:
    if head.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        return head.decode("utf-16", "replace").strip().lower()
    return head.removeprefix(BOM_UTF8).decode("utf-8", "replace").strip().lower()


def _text_kind(head: bytes) -> Refusal | None:
    text = _as_text(head)[:512]
    if not text:
        fix = "Check the path that you uploaded, and that the export finished."
        return refusal("empty_file", "The file is empty.", fix)
    if is_lfs_pointer(head):
        fix = "Run 'git lfs pull' in its repository, and upload the file that arrives."
        return not_onnx("a Git LFS pointer", fix, "git_lfs_pointer")
    if "\ufffd" in text or not "".join(text.split()).isprintable():
        return None
    if re.match(r"<(!doctype|html|head|body|\?xml|!--|meta|script|title)", text):
        fix = "Download the file itself: on Hugging Face, use /resolve/ in place of /blob/."
        return not_onnx("a web page (HTML or XML)", fix, "web_page")
    if re.match(r"<?\s*ir_version\s*:", text):
        fix = "Save it in binary form: onnx.save(onnx.load(path), 'model.onnx')."
        return not_onnx("a graph written out as text", fix)
    kind = "JSON text" if text[0] in "{[" else "plain text"
    return not_onnx(kind, "Open it: a failed download often leaves its error message in the file.")


def _binary_kind(head: bytes) -> Refusal | None:
    # Ultralytics puts a length and a JSON header before the plan.
    plan_start = 4 + int.from_bytes(head[:4], "little") if head[4:5] == b"{" else 0
    if _PLAN.match(head, plan_start):
        fix = "An engine is native code for one GPU and version. Upload the ONNX that it came from."
        return not_onnx("a TensorRT engine", fix, "tensorrt_engine")
    if head.startswith(b"PK\x03\x04"):
        return _zip_kind(head)
    if re.match(rb"\x80[\x02-\x05]", head):
        fix = f"{_TORCH} For scikit-learn, use skl2onnx."
        return not_onnx("a Python pickle, such as a PyTorch checkpoint", fix, "pytorch_checkpoint")
    if head[4:8] == bytes(4) and re.match(rb'\{\s*"', head[8:]):
        return not_onnx("a safetensors file (weights with no graph)", _EXPORT, "other_format")
    if head.startswith(b"GGUF"):
        return not_onnx("a GGUF file for llama.cpp", _EXPORT, "other_format")
    if head.startswith(b"\x89HDF"):
        fix = "Load it in Keras, and call model.export('model.onnx', format='onnx')."
        return not_onnx("a Keras (HDF5) model", fix, "other_format")
    if head[4:8] == b"TFL3":
        fix = _TF2ONNX.format("--tflite model.tflite")
        return not_onnx("a TensorFlow Lite (TFLite) model", fix, "other_format")
    if head[4:8] == b"ORTM":
        fix = "Upload the .onnx file that it was converted from."
        return not_onnx("in ONNX Runtime's own .ort format", fix, "other_format")
    if head.startswith(_COMPRESSED) or head[257:263] in (b"ustar\0", b"ustar "):
        return not_onnx("a compressed file or tar archive", _UNPACK, "archive")
    if head.startswith(b"\x93NUMPY"):
        return not_onnx("a NumPy array", "Upload the model as 'file'; arrays go to /infer.")
    if head.startswith(_PICTURES):
        return not_onnx("a picture, recording or document", "Upload the model as 'file'.")
    return None


def _zip_kind(head: bytes) -> Refusal:
    if b"data.pkl" in head or b"/archive_format" in head or b"/data/weights/" in head:
        return not_onnx("a PyTorch checkpoint", _TORCH, "pytorch_checkpoint")
    if b"keras_version" in head or b"model.weights.h5" in head:
        fix = "Load it in Keras, and call model.export('model.onnx', format='onnx')."
        return not_onnx("a Keras model", fix, "other_format")
    if b".npy" in head[:512]:
        return not_onnx("a NumPy .npz archive", "Upload it as 'sample', and the model as 'file'.")
    return not_onnx("a zip archive", _UNPACK, "archive")


def _protobuf_kind(head: bytes) -> Refusal | None:
    # UFF opens with two numbers; in ONNX, field 2 is text.
    if re.match(rb"\x08.\x10.[\x1a\x22]", head, re.DOTALL):
        fix = "TensorRT no longer reads UFF. " + _TF2ONNX.format("--saved-model FOLDER")
        return not_onnx("a UFF file", fix, "uff_file")
    if head.startswith(b"\x08\x01\x12") and (b"serve" in head or b"saver_filename" in head):
        fix = _TF2ONNX.format("--saved-model FOLDER")
        return not_onnx("a TensorFlow SavedModel", fix, "other_format")
    if head.startswith(b"\x0a") and (b"Placeholder" in head or b"\x12\x05Const" in head):
        fix = _TF2ONNX.format("--graphdef model.pb --inputs NAME:0 --outputs NAME:0")
        return not_onnx("a frozen TensorFlow graph", fix, "other_format")
    return None


def _claimed_size(path: Path) -> int:
    """Returns where the model's top-level fields say that they end, or 0 if they are not ONNX's."""
    end = 0
    with path.open("rb") as file:
        for _ in range(_MAX_FIELDS):
            file.seek(end)
            if not (data := file.read(20)):
                break
            key, key_size = _varint(data)
            value, value_size = _varint(data[key_size:])
            field, wire_type = divmod(key, 8)
            if end == 0 and field != 1:
                return 0
            if wire_type == 0 and field in _NUMBER_FIELDS:
                end += key_size + value_size
            elif wire_type == 2 and field in _SIZED_FIELDS:
                end += key_size + value_size + value
            else:
                return 0
    return end


def _varint(data: bytes) -> tuple[int, int]:
    """Reads the number and its size, which is past the end of `data` if it was cut off."""
    value = 0
    for index, byte in enumerate(data):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, index + 1
    return value, len(data) + 1
