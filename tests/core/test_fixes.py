"""A fix's words for a form and for the command line, and its options for a rebuild."""

import msgspec
import pytest

from enginesmith.cli.exits import as_failure
from enginesmith.cli.fixes import with_flags
from enginesmith.core.errors import Conflict
from enginesmith.core.findings import Finding, FindingReply
from enginesmith.core.fixes import advise, joined, offer

FALLBACK = offer("Or use {}.", fallback=True)
PROFILES = {"it's": {"x {}": {"max": [4]}}}
AS_JSON = '{"it\'s": {"x {}": {"max": [4]}}}'


def reply(fix):
    return msgspec.to_builtins(FindingReply.of(Finding("error", "code", "It fails.", fix)))


@pytest.mark.parametrize(
    ("fix", "form", "flags", "options"),
    [
        (None, None, "", {}),
        (
            joined("Cut {} out.", FALLBACK, offer("Or {}.", max_length=8)),
            "Cut {} out. Or use fallback=true. Or max_length=8.",
            "Cut {} out. Or use --fallback. Or --max-length 8.",
            {"fallback": "true"},
        ),
        (
            offer("Use {} and {}.", dynamic_batch=True, dims="batch=1:2:4"),
            "Use dynamic_batch=true and dims=batch=1:2:4.",
            "Use --dynamic-batch and --dims batch=1:2:4.",
            {"dynamic_batch": "true", "dims": "batch=1:2:4"},
        ),
        (
            offer("Use {}", profiles=PROFILES),
            f"Use profiles={AS_JSON}",
            """Use --profiles '{"it'"'"'s": {"x {}": {"max": [4]}}}'""",
            {"profiles": AS_JSON},
        ),
        (
            advise("State {} or {}.", pooling=("cls", "last")),
            "State pooling=cls or pooling=last.",
            "State --pooling cls or --pooling last.",
            {},
        ),
        (advise("Add {}", sample="@a.npz"), "Add -F sample=@a.npz", "Add --sample a.npz", {}),
    ],
)
def test_a_fix_has_words_for_each_client_and_options(fix, form, flags, options):
    found = reply(fix)
    assert (found["fix"], with_flags(found["fix_parts"])) == (form, flags)
    assert found["options"] == options


def test_a_fix_reads_well_without_an_offer():
    fix = joined(offer("Use {}.", precision="model"), FALLBACK, advise("Add {}.", sample="@a.npz"))
    kept = fix.keeping(lambda options: "precision" not in options)
    assert str(kept) == "Use fallback=true. Add -F sample=@a.npz."
    assert kept.rebuild_options() == {"fallback": "true"}
    assert FALLBACK.keeping(lambda _: False) is None


def test_an_error_that_names_an_option_has_words_for_each_client():
    error = Conflict(joined("'refit=true' has no build.", advise("Use {}.", refit=True)))
    assert error.body()["error"] == "'refit=true' has no build. Use refit=true."
    assert str(as_failure(error)) == "'refit=true' has no build. Use --refit."
