import ast
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import orchestrator
from envs.sql_agent import agent, tables
from envs.sql_agent.questions import STAGES, problem_for
from orchestrator.tasks.source import make_task


@pytest.fixture
def database(tmp_path):
    tables.write(path := tmp_path / "what?.sqlite", [tables.Table("pets", ["name"], [("Rex",)])])
    return path


def test_the_agent_imports_nothing_of_ours():
    nodes = list(ast.walk(ast.parse(Path(agent.__file__).read_text())))
    imported = {one.module for one in nodes if isinstance(one, ast.ImportFrom)}
    imported |= {alias.name for one in nodes if isinstance(one, ast.Import) for alias in one.names}
    assert "openai" in imported
    assert not {name.partition(".")[0] for name in imported} & {"envs", "orchestrator", "rewards"}


@pytest.mark.parametrize(
    "sql",
    [
        "DROP TABLE pets",
        "UPDATE pets SET name = 'x'",
        "ATTACH '{}/new' AS other",
        "VACUUM INTO '{}/new'",
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT COUNT(*) FROM n",
        "SELECT zeroblob(999999999)",
        "PRAGMA hard_heap_limit = 1000",
        "SELECT 1; SELECT 2",
        "SELECT '\0'",
    ],
)
def test_a_query_can_neither_write_nor_run_on(database, sql):
    assert agent.query(database, sql.format(database.parent), seconds=0.05).startswith("Error: ")
    assert (agent.query(database, "SELECT * FROM pets"), list(database.parent.iterdir())) == ("Rex", [database])


@pytest.mark.parametrize("stage", STAGES)
def test_questions_are_held_out_and_have_one_answer_that_cannot_be_guessed(tmp_path, stage):
    """The guess is the best in hindsight for each kind of question."""
    problems = {split: [problem_for(make_task(0, stage, split, n)) for n in range(1000)] for split in ("train", "eval")}
    assert not {one.question for one in problems["train"]} & {one.question for one in problems["eval"]}
    answers = defaultdict(Counter)
    for number, problem in enumerate(problems["eval"]):
        tables.write(tmp_path / str(number), problem.tables)
        answer = agent.query(tmp_path / str(number), problem.sql)
        assert answer.isalnum()
        assert answer != "None"
        answers[answer.isdecimal(), *re.findall(r"\b[A-Z]{3,}\b|SELECT name", problem.sql)][answer] += 1
    guessed = sum(max(counts.values()) for counts in answers.values()) / 1000
    print(f"{stage}: the best answers without a query score {guessed}")
    assert guessed < 0.15


def test_the_expert_solves_every_stage():
    settings = ["cluster.env_workers=0", "eval.episodes=8", f"eval.stages={','.join(STAGES)}"]
    assert orchestrator.evaluate("sql-agent", "expert", settings)["score"] == 1
