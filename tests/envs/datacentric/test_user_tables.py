import io
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from envs import Task
from envs.datacentric import Datacentric
from envs.datacentric.mending import _content
from envs.datacentric.repairs import Repair
from envs.datacentric.user_table import load_user_table

COUNT = 80
STARTS, KINDS = [7 * n for n in range(COUNT)], ["cat", "dog"] * (COUNT // 2)


def repaired(path):
    own = load_user_table(str(path), "kind", ["start <= end"])
    return _content(own, Repair("fill mean")(Repair("fix order")(own.table, 0), 0))


def write_csv(path, *first):
    rows = [*first, *(f"{start},{start + 1000.5},{kind}" for start, kind in zip(STARTS, KINDS, strict=True))]
    path.write_text("\n".join(["start,end,kind", *rows]))
    return path


@pytest.mark.parametrize(
    ("high", "low"), [("9", "2.5"), ("1700000000.123456789", "0.1234567890123456"), ("1700000000123456789", "-3")]
)
def test_swapped_numbers_keep_every_digit(tmp_path, high, low):
    content = repaired(write_csv(tmp_path / "a.csv", f"{high},{low},cat"))
    assert content.decode().split("\n")[1] == f"{low},{high},cat"


@pytest.mark.parametrize(
    ("kind", "low", "after"),
    [
        (pa.int16(), 2.0, pa.int16()),
        (pa.int16(), 2.5, pa.float64()),
        (pa.float32(), 2.5, pa.float32()),
        (pa.float32(), 2.123456789, pa.float64()),
        (pa.decimal128(21, 1), 2.5, pa.decimal128(21, 1)),
        (pa.decimal128(21, 1), 2.25, pa.float64()),
    ],
)
def test_a_parquet_column_is_widened_if_it_cannot_hold_a_swapped_number(tmp_path, kind, low, after):
    ends = [low, *(start + 1000.5 for start in STARTS[1:])]
    table = pa.table({"start": pa.array([9, *STARTS[1:]]).cast(kind), "end": ends, "kind": KINDS})
    pq.write_table(table, tmp_path / "a.parquet")
    out = pq.read_table(io.BytesIO(repaired(tmp_path / "a.parquet")))
    assert out.schema.types == [after, pa.float64(), pa.string()]
    assert out["start"].to_pylist() == [Decimal(low), *STARTS[1:]]
    assert out["end"].to_pylist() == [9, *ends[1:]]


def test_without_injection_training_sees_no_row_that_scores_an_evaluation(tmp_path):
    env = Datacentric(table=str(write_csv(tmp_path / "a.csv")), target="kind", inject=False)

    def rows(split):
        env.reset(Task(0, stage="hard", split=split))
        setting = env._session.setting
        return [set(map(tuple, part.values)) for part in (setting.table, setting.validation, setting.test)]

    assert set.union(*rows("train")).isdisjoint(rows("eval")[2] | rows("test")[2])
