"""A fix's options, for a rebuild and as flags."""

import pytest

from enginesmith.core.findings import Finding
from enginesmith.core.fixes import with_flags

PROFILES = '{"it": {"x y": {"min": [1], "opt": [2], "max": [4]}}}'


@pytest.mark.parametrize(
    ("fix", "options", "flags"),
    [
        ("Cut it. Or serve it with fallback=true.", {"fallback": "true"}, "with --fallback."),
        ("Use precision=model, or fallback=true", {"precision": "model"}, "--precision model, or"),
        ("Set tolerance=0.03. Then", {"tolerance": "0.03"}, "--tolerance 0.03. Then"),
        (f"Use profiles={PROFILES}. Or", {"profiles": PROFILES}, f"--profiles '{PROFILES}'. Or"),
        ("Export it, and upload with precision=fp16.", {}, "--precision fp16."),
        ("Upload a sample, or use backend=onnxruntime.", {"backend": "onnxruntime"}, "--backend"),
        ("Add some: -F sample=@inputs.npz", {}, "some: --sample inputs.npz"),
        ('Name one: image={"x": SETTINGS}', {}, 'image={"x": SETTINGS}'),
        ("Call check_model(path, full_check=True).", {}, "full_check=True"),
    ],
)
def test_a_fix_has_its_options_and_its_flags(fix, options, flags):
    assert Finding("error", "code", "It fails.", fix).options == options
    assert flags in with_flags(fix)
