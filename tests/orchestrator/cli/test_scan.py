import json
import os
from pathlib import Path

import pytest

from orchestrator.cli.scan import MAX_BYTES

PRESIDIO = Path(__file__).parents[4] / "shared/data/presidio_synth_v2.json"
CARD = "4111 1111 1111 1111"
TEXT = "Ann: ann@example.com, bob at example dot com, 10.4.2.17\u2028"
LABELS = [(0, 3, "GIVENNAME1"), (5, 20, "EMAIL"), (22, 44, "EMAIL"), (46, 54, "IP")]  # the last is one short
MASK = [{"value": TEXT[start:end], "start": start, "end": end, "label": label} for start, end, label in LABELS]
SPANS = [{"start_position": start, "end_position": end, "entity_type": label} for start, end, label in LABELS]


@pytest.fixture
def file(tmp_path):
    def write(content, name="input.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_findings_have_lines_and_no_values(cli, file, newline):
    key = ["-----BEGIN " + "PRIVATE KEY-----", "Ab1" * 20, "-----END " + "PRIVATE KEY-----"]
    path = file(newline.join(["\ufeffann@example.com", "a page\x0cbreak", *key, f"card {CARD}"]))
    status, out, err = cli("scan", path, "--json")
    assert (status, err) == (1, "")
    assert json.loads(out) == {
        "verdict": "block",
        "error": None,
        "findings": [
            {"line": 1, "type": "email", "severity": "warn"},
            {"line": 3, "type": "private_key", "severity": "block"},
            {"line": 6, "type": "payment_card", "severity": "block"},
        ],
    }


@pytest.mark.parametrize(("text", "verdict"), [("", "pass"), ("the gate is red", "pass"), ("a@example.com", "warn")])
def test_only_a_block_is_a_fault(cli, file, text, verdict):
    status, out, _ = cli("scan", file(text), "--json")
    assert (status, json.loads(out)["verdict"]) == (0, verdict)


def test_the_listing_is_plain_text(cli, file, tmp_path):
    status, out, _ = cli("scan", file(f"\n{CARD}", "[red]\x1b.txt"))
    name = tmp_path / "[red]\\x1b.txt"
    assert (status, out) == (1, f"{name}:2: payment_card (block)\n{name}: block, 1 found\n")


def test_a_failed_scan_is_a_fault(cli, file, monkeypatch):
    monkeypatch.setattr("stdnum.luhn.is_valid", lambda number: {}[number])
    status, out, err = cli("scan", file(CARD), "--json")
    assert (status, json.loads(out), err) == (1, {"verdict": "block", "findings": [], "error": "KeyError"}, "")
    status, out, _ = cli("scan", file(json.dumps({"full_text": CARD, "spans": []})), "--labelled", "--json")
    assert (status, json.loads(out)["failed_scans"]) == (1, 1)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (f"{CARD}\ncafé".encode("latin-1"), "", "not UTF-8 (unexpected end of data on line 2)"),
        (CARD.encode("utf-16"), "", "not UTF-8"),
        (CARD.encode("utf-16-le"), "", "NUL bytes"),
        (CARD, "--templates odd", "add --labelled"),
        (CARD, "--labelled", "line 1 is not valid JSON"),
        ("[]", "--labelled", "no records"),
        pytest.param("[" * 100_000, "--labelled", "too deep", id="deep"),
        (json.dumps([CARD]), "--labelled", "record 1 needs full_text"),
        (json.dumps({"full_text": None, "spans": []}), "--labelled", "must be a string"),
        (json.dumps({"source_text": CARD, "privacy_mask": CARD}), "--labelled", "privacy_mask is not valid JSON"),
        (json.dumps({"source_text": CARD, "privacy_mask": [CARD]}), "--labelled", "privacy_mask[0] needs whole"),
        (json.dumps({"source_text": CARD, "privacy_mask": MASK}), "--labelled", "privacy_mask[1] needs 0 <="),
        (json.dumps({"full_text": CARD, "spans": []}), "--labelled --templates odd", "template_id in every"),
        (json.dumps({"full_text": "", "spans": [], "template_id": 0}), "--labelled --templates odd", "no record has"),
    ],
)
def test_bad_input_gets_one_message(cli, file, content, options, cause):
    path = file(content)
    status, out, err = cli("scan", path, "--json", *options.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith(f"drillyard: {path}: ")
    assert cause in err
    assert CARD not in err


def test_missing_and_oversized_files_are_refused(cli, file, tmp_path):
    large = file("")
    os.truncate(large, MAX_BYTES + 1)
    for path, cause in [(tmp_path / "absent", "No such file"), (tmp_path, "directory"), (large, "split it")]:
        status, _, err = cli("scan", path)
        assert status == 2
        assert cause in err


@pytest.mark.parametrize("as_array", [True, False])
@pytest.mark.parametrize(
    "record",
    [
        {"source_text": TEXT, "privacy_mask": MASK},
        {"source_text": TEXT, "privacy_mask": json.dumps(MASK)},
        {"full_text": TEXT, "spans": SPANS},
    ],
)
def test_labelled_spans_must_match_exactly(cli, file, record, as_array):
    content = json.dumps([record] * 2, indent=1) if as_array else f"{json.dumps(record, ensure_ascii=False)}\r\n" * 2
    status, out, _ = cli("scan", file(content), "--labelled", "--json")
    result = json.loads(out)
    assert status == 0
    assert result["types"] == {
        "email": {"precision": 1, "recall": 0.5, "f1": 2 / 3, "labelled": 4, "found": 2, "right": 2},
        "ip_address": {"precision": 0, "recall": 0, "f1": 0, "labelled": 2, "found": 2, "right": 0},
    }
    assert result["overall"]["f1"] == 0.4
    assert result["uncovered"] == {"GIVENNAME1": 2}


def test_the_table_shows_one_half_and_what_is_not_covered(cli, file):
    records = [
        {"full_text": TEXT, "spans": SPANS, "template_id": 1},
        {"full_text": CARD, "spans": [], "template_id": 2},
    ]
    path = file(json.dumps(records))
    odd, even = (cli("scan", path, "--labelled", "--templates", half)[1] for half in ("odd", "even"))
    assert "0.667" in odd
    assert "not covered: GIVENNAME1 (1)" in odd
    assert "payment_card" not in odd
    assert "payment_card" in even
    assert "ann@" not in odd


@pytest.mark.skipif(not PRESIDIO.exists(), reason="needs presidio_synth_v2.json in ../shared/data")
def test_f1_on_held_out_presidio_templates(cli):
    status, out, _ = cli("scan", PRESIDIO, "--labelled", "--templates", "odd", "--json")
    result = json.loads(out)
    assert status == 0
    assert result["overall"]["f1"] >= 0.90
    assert "PERSON" in result["uncovered"]
