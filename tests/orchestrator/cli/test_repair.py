import csv
import io
import json
import math
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from envs import Task
from envs.datacentric import Datacentric, sheets
from envs.datacentric.cells import decimal_mark, number_in
from orchestrator.commands.train import train
from tests.support import ROOT, mlp_recipe, toy_recipe

HEADER = ["id", "Size", "weight", "colour", "note", "kind"]
DATA = ROOT.parent / "shared" / "data"


def records(spoil=True, count=400):
    """`kind` follows from size and colour. Nearly every row of one kind has a gap."""
    rng, rows = random.Random(0), []
    for number in range(count):
        kind = rng.choice(["cat", "dog"])
        colour = rng.choice(["red", "blue", "red" if kind == "cat" else "blue"])
        size, weight = rng.gauss(10 if kind == "cat" else 13, 1), rng.randint(900, 4000)
        row = [str(number), f"{size:.2f}", str(weight), colour, f"=note, {rng.random()}", kind]
        if spoil and kind == "dog" and rng.random() < 0.99:
            row[rng.choice([2, 3])] = ""
        rows.append(row)
    if spoil:
        rows[0][2], rows[1][2], rows[2][5] = "?", "$1200", ""
    return rows


def as_csv(rows, header=HEADER, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


@pytest.fixture
def repair(cli, tmp_path):
    def run(content, *more, name="in.csv", target="kind"):
        path, out = tmp_path / name, tmp_path / f"out-{name}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        original = path.read_bytes()
        status, printed, errors = cli("repair", path, "--target", target, "--out", out, "--json", *more)
        assert path.read_bytes() == original
        return (json.loads(printed), out) if status == 0 else (status, errors)

    return run


def figures(report):
    changes = [(c["repair"], len(c["cells"]), len(c["removed"]), len(c["added"])) for c in report["changes"]]
    return report["before"], report["after"], report["gain_ci"], changes


def test_repair_gains_lists_every_change_and_touches_nothing_else(repair):
    report, out = repair(as_csv(records()))
    assert 0 < report["gain_ci"][0] <= report["after"] - report["before"] <= report["gain_ci"][1]
    assert (report["helped"], report["ignored_columns"], report["rows_without_target"]) == (True, ["id", "note"], 1)
    expected = records()
    for cell in (cell for change in report["changes"] for cell in change["cells"]):
        expected[cell["line"] - 2][HEADER.index(cell["column"])] = cell["now"]
    assert list(csv.reader(out.open(newline=""))) == [HEADER, *expected]
    assert expected[1][2] == "1200"
    assert all(row[2].isdecimal() and row[3] in ("red", "blue") for row in expected if row[5])


def test_it_says_so_when_nothing_helps(repair, cli, tmp_path):
    report, out = repair(as_csv(records(spoil=False)))
    assert (report["changes"], report["gain_ci"], report["helped"]) == ([], [0, 0], False)
    assert list(csv.reader(out.open(newline=""))) == [HEADER, *records(spoil=False)]
    assert "Nothing helps" in cli("repair", tmp_path / "in.csv", "--target", "kind", "--out", out)[1]


def test_no_decision_sees_the_test_rows(repair):
    from envs.datacentric.problems import problem_as_it_is
    from envs.datacentric.user_table import load_user_table

    report, out = repair(as_csv(records()))
    own = load_user_table(str(out.with_name("in.csv")), "kind")
    tested = set(problem_as_it_is(own.table).setting.test.values[:, 1])
    others = set(problem_as_it_is(own.table).setting.table.values[:, 1])
    others |= set(problem_as_it_is(own.table).setting.validation.values[:, 1])
    flipped = records()
    for row in flipped:
        if float(row[1]) in tested - others and row[5] and int(row[0]) > 9:
            row[5] = "cat" if row[5] == "dog" else "dog"
    other, _ = repair(as_csv(flipped), name="flipped.csv")
    assert figures(other)[3] == figures(report)[3] != []
    assert other["after"] < report["after"] - 0.2


def test_cells_that_say_something_are_not_overwritten(repair):
    rows = records(spoil=False)
    for number, row in enumerate(rows):
        row[2] = {5: "51k", 6: "<0.1"}.get(number, row[2])
        row[3] = ("EU", "NA", "APAC")[number % 3]
        row[4] = "a" if number % 70 == 0 else ""
        row.append("5+" if number % 10 == 0 else str(number % 4))
    report, out = repair("\ufeff" + as_csv(rows, [*HEADER, "rooms"]))
    assert out.read_text() == "\ufeff" + as_csv(rows, [*HEADER, "rooms"], lineterminator="\n")
    assert report["ignored_columns"] == ["id", "note"]


def test_copies_under_new_row_numbers_are_not_held_out_and_a_coarse_table_has_none(repair):
    rng = random.Random(0)
    noise = [[f"{rng.random():.4f}", f"{rng.random():.4f}", rng.choice("ab")] for _ in range(200)]
    numbered = [[number if number != 7 else "", *row] for number, row in enumerate(noise * 4)]
    report, _ = repair(as_csv(numbered, ["", "x", "y", "kind"]))
    assert (report["test_rows"], report["ignored_columns"], report["before"] < 0.7) == (50, [""], True)
    coarse = [[x, rng.choice("pq"), x] for x in rng.choices("ab", k=200)]
    report, _ = repair(as_csv(coarse, ["x", "y", "kind"]), name="coarse.csv")
    assert (report["test_rows"], report["before"], report["changes"]) == (50, 1, [])


def european():
    rows = [[row[0], row[1].replace(".", ","), *row[2:]] for row in records()]
    return as_csv(
        [[*r[:2], f"{int(r[2]):,}".replace(",", ".") if r[2].isdecimal() else r[2], *r[3:]] for r in rows],
        delimiter=";",
    )


@pytest.mark.parametrize(
    "saved",
    [
        european,
        lambda: as_csv([["", "cm", "g", "", "", "species"][::-1], *(row[::-1] for row in records())], HEADER[::-1]),
        lambda: as_csv(records()).replace("1", "\uff11", 9).replace(",red,", ",Red.,", 3),
        lambda: "\ufeffPets 2024,,,,,\r\n,,,,,\r\n" + as_csv([*records()[:50], [], [""] * 6, *records()[50:]]),
        lambda: as_csv([[*r[:3], r[3].upper() if int(r[0]) % 2 else r[3], r[4], r[5].title()] for r in records()]),
        lambda: as_csv(
            [[cell or "N/A" for cell in row] for row in records()], [h.upper() for h in HEADER], delimiter="\t"
        ),
        lambda: as_csv([[row[0], f"${row[1]}", *row[2:]] for row in records()]),
    ],
    ids=[
        "decimal-commas",
        "units-row-and-column-order",
        "typed",
        "title-and-empty-rows",
        "letter-case",
        "tabs-and-n/a",
        "currency",
    ],
)
def test_a_file_as_spreadsheets_save_it_gives_the_same_result(repair, saved):
    assert figures(repair(saved(), name="saved.csv")[0]) == figures(repair(as_csv(records()))[0])


def test_parquet_keeps_its_types(repair):
    rows = records()[3:]
    kinds = (int, float, int, str, str, str)
    table = pa.table(
        {h: [kind(r[i]) if r[i] else None for r in rows] for i, (h, kind) in enumerate(zip(HEADER, kinds, strict=True))}
    )
    buffer = pa.BufferOutputStream()
    pq.write_table(table, buffer)
    report, out = repair(bytes(buffer.getvalue()), name="in.parquet")
    assert figures(report) == figures(repair(as_csv(rows))[0])
    assert pq.read_table(out).schema == table.schema
    assert pq.read_table(out)["weight"].null_count == 0 < table["weight"].null_count


def test_parquet_keeps_the_order_of_its_categories_and_pandas_index_is_unread(repair):
    import pandas as pd

    frame = (
        pd.DataFrame(records()[3:], columns=HEADER)
        .sort_values("kind", ignore_index=True)
        .sample(frac=0.4, random_state=0)
    )
    frame["colour"] = pd.Categorical(frame["colour"].replace("", None), ["white", "red", "blue"], ordered=True)
    report, out = repair(frame.to_parquet(), name="in.parquet")
    assert report["ignored_columns"] == ["id", "note", "__index_level_0__"]
    written = pd.read_parquet(out)["colour"]
    assert (list(written.cat.categories), written.cat.ordered) == (["white", "red", "blue"], True)
    assert written[frame["colour"].notna()].equals(frame["colour"].dropna())


@pytest.mark.parametrize(
    ("name", "unread"),
    [("", True), ("Unnamed: 0", True), ("pet_id", True), ("PetId", True), ("acid", False), ("price index", False)],
)
def test_sparse_whole_numbers_are_unread_where_they_are_named_as_ids(repair, name, unread):
    report, _ = repair(as_csv([[int(row[0]) * 7, *row[1:]] for row in records()], [name, *HEADER[1:]]))
    assert (name in report["ignored_columns"]) == unread


@pytest.mark.parametrize("form", ["2024-03-0{} 00:00:00", "3/{}/24", "0{}.03.2024", "{}-Mar-24", "March {}, 2024"])
def test_a_missing_date_is_not_made_up(repair, form):
    rows = [[*row, form.format(1 + number % 5) if number % 7 else ""] for number, row in enumerate(records())]
    report, out = repair(as_csv(rows, [*HEADER, "seen"]))
    assert figures(report) == figures(repair(as_csv(records()), name="plain.csv")[0])
    assert [row[-1] for row in csv.reader(out.open(newline=""))][1:] == [row[-1] for row in rows]


def test_removed_and_added_rows_are_listed(tmp_path):
    from envs.datacentric.mending import apply_repairs
    from envs.datacentric.user_table import load_user_table

    rows = records(spoil=False, count=3000)
    wrong = [[*row[:5], "cat" if row[5] == "dog" else "dog"] for row in rows[:600]]
    (tmp_path / "a.csv").write_text(as_csv([*wrong, *rows[600:], *wrong * 6]))
    own = load_user_table(str(tmp_path / "a.csv"), "kind")
    env = Datacentric(table=str(tmp_path / "a.csv"), target="kind", inject=False)
    env.reset(Task(0, stage="hard", split="eval"))
    actions = []
    for _ in range(3):
        actions.append(env.expert())
        env.step(actions[-1])
    mended = apply_repairs(own, actions)
    assert [(c["repair"], c["removed"]) for c in mended.report["changes"]] == [
        ("drop duplicates", [*range(3002, 6602)])
    ]
    assert mended.content.count(b"\n") == 3001


@pytest.mark.parametrize(
    ("content", "target", "message"),
    [
        (as_csv(records()), "species", "no column 'species'; its header seems to be: id, Size"),
        (as_csv([[*row[:5], "cat"] for row in records()]), "kind", "one class only"),
        (as_csv(records()[:20]), "kind", "at least 40"),
        (as_csv(records()[3:10] * 20), "kind", "7 different rows"),
        (as_csv(records()), "weight", "at most 30"),
        (as_csv([row[4:] for row in records()], HEADER[4:]), "kind", "no other column"),
        (as_csv(records()).encode("utf-16"), "kind", "not UTF-8"),
        ("", "kind", "is empty"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_a_table_that_cannot_be_repaired_gets_one_clear_message(repair, tmp_path, content, target, message):
    status, errors = repair(content, target=target)
    assert (status, errors.count("\n"), message in errors, "in.csv" in errors) == (2, 1, True, True)
    assert not (tmp_path / "out-in.csv").exists()


def test_the_input_is_never_the_output_and_size_is_limited(cli, repair, tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "MAX_ROWS", 100)
    assert "over the limit of 100 rows" in repair(as_csv(records()))[1]
    (tmp_path / "link.csv").hardlink_to(tmp_path / "in.csv")
    status, _, errors = cli("repair", tmp_path / "in.csv", "--target", "kind", "--out", tmp_path / "link.csv")
    assert (status, "never changed" in errors) == (2, True)


@pytest.mark.parametrize(
    ("text", "mark", "number"),
    [("1,234.5", ".", 1234.5), ("1.234,5", ",", 1234.5), ("1 234", ",", 1234), ("-$5", ".", -5), ("1e3", ".", 1000)],
)
def test_numbers_are_read_as_written(text, mark, number):
    assert number_in(text, mark)[0] == number
    assert math.isnan(number_in("1e99", mark)[0])


def test_an_ambiguous_decimal_mark_is_not_guessed():
    assert decimal_mark(["1,234", "0,5"], ";") == ","
    with pytest.raises(ValueError, match="decimal mark or a thousands separator"):
        decimal_mark(["1,234", "950"], ";")


def test_a_model_trains_on_a_user_s_table_and_then_repairs_it(repair, tiny, tmp_path):
    (tmp_path / "pets.csv").write_text(as_csv(records(spoil=False)))
    options = f"env.options={{table: {tmp_path / 'pets.csv'}, target: kind}}"
    settings = (
        "env.name=datacentric",
        options,
        "policy.history=last",
        "steps=1",
        "warm_start.episodes=2",
        "eval.episodes=0",
    )
    train(toy_recipe(tmp_path, tiny("gpt_neox"), *settings, "algorithm.groups=1"), tmp_path / "run")
    assert json.loads((tmp_path / "run" / "warm_start.jsonl").read_text())["expert_score"] == 1
    by_model, _ = repair(as_csv(records()), "--policy", tmp_path / "run")
    assert by_model["before"] == repair(as_csv(records()))[0]["before"]


def test_an_mlp_that_was_trained_on_generated_tables_repairs_one_of_two_classes(repair, tmp_path):
    settings = "env.name=datacentric", "steps=1", "algorithm.groups=1", "eval.episodes=0"
    train(mlp_recipe(tmp_path, *settings), tmp_path / "run")
    by_mlp, _ = repair(as_csv(records()), "--policy", tmp_path / "run")
    assert by_mlp["before"] == repair(as_csv(records()))[0]["before"]


@pytest.mark.skipif(not DATA.exists(), reason="these tables are not ours, and are not in the repository")
@pytest.mark.parametrize(("name", "target"), [("titanic.csv", "survived"), ("mpg.csv", "origin")])
def test_real_tables_keep_their_columns(repair, name, target):
    report, out = repair((DATA / name).read_bytes(), name=name, target=target)
    assert out.read_text().splitlines()[0] == (DATA / name).read_text().splitlines()[0]
    assert report["changes"]
    assert report["after"] > 0.7


@pytest.mark.parametrize(("separator", "line_end"), [(",", "\r\n"), (", ", "\n"), ("\t", "\n")])
def test_every_byte_that_no_repair_touched_stays(repair, separator, line_end):
    def file(rows):
        lines = [separator.join([*row, ""]) for row in (HEADER, *rows)]
        return line_end.join(["\ufeffPets", "", *lines[:9], "", *lines[9:]]).encode()

    notes = ("  indented {} ", '"needless quotes {}"', ' "a, ""b""\n{}"', '5" nail {}')
    rows = [[f"00{row[0]}", f" {row[1]}", *row[2:4], notes[n % 4].format(n), row[5]] for n, row in enumerate(records())]
    report, out = repair(file(rows))
    lines = sheets.read_sheet(out, "kind").lines
    before = file(rows)
    for cell in (cell for change in report["changes"] for cell in change["cells"]):
        rows[lines.index(cell["line"])][HEADER.index(cell["column"])] = cell["now"]
    assert out.read_bytes() == file(rows) != before


def test_parquet_cells_that_python_cannot_hold_stay(repair):
    numbers = pa.array(range(1, 401))
    odd = {"time": numbers.cast(pa.time64("ns")), "span": numbers.cast(pa.duration("ns"))}
    odd |= {"text": numbers.cast(pa.string()).cast(pa.string_view()), "kept": pa.array([[n, None] for n in range(400)])}
    table = pa.table(dict(zip(HEADER, zip(*records(), strict=True), strict=True)) | odd)
    pq.write_table(table, buffer := io.BytesIO())
    report, out = repair(buffer.getvalue(), name="in.parquet")
    assert report["changes"]
    assert pq.read_table(out).select(list(odd)).equals(table.select(list(odd)))


def test_a_table_of_too_many_columns_is_refused(repair):
    status, message = repair(as_csv([["1"] * 2001], ["kind", *range(2000)]))
    assert (status, "2,001 columns, and the limit is 2,000" in message) == (2, True)
