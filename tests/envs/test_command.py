import json
import os
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import yaml

import orchestrator
from envs.data.data_sets import Location, load_rows
from envs.sandbox.output import MAX_OUTPUT_BYTES
from envs.sandbox.program import require_sandbox
from orchestrator.cluster.shipping import NodeCopies, inputs_of
from orchestrator.commands.preflight import load_recipe
from orchestrator.rollout.agents import ConstantAgent
from orchestrator.rollout.env_factory import opened_env
from orchestrator.rollout.worker import local_workers
from orchestrator.tasks.source import make_task
from tests.harnesses import assert_nothing_left, held

ASK = """ask() {
  curl -sSf "$OPENAI_BASE_URL/chat/completions" -H "Authorization: Bearer $OPENAI_API_KEY" \\
    -d '{"messages": [{"role": "user", "content": "hi"}]}'
}
"""
GRADERS = """
import json, pathlib
def keep(output, folder, task):
    seen = {"output": output, "task": task, "folder": str(folder), "files": sorted(p.name for p in folder.iterdir())}
    with open(pathlib.Path(__file__).with_name("seen.jsonl"), "a") as file:
        file.write(json.dumps(seen) + "\\n")
    return 1
async def exits(exit_code, **rest):
    return -exit_code
def needs(answer):
    return answer == "007"
def adds(cut, exceeded):
    return cut + exceeded
def wraps(**given):
    return exits(**given)
"""


@pytest.fixture
def project(tmp_path):
    def write(script, **options):
        (tmp_path / "my agent.sh").write_text(ASK + script)
        (tmp_path / "graders.py").write_text(GRADERS)
        given = {"command": "sh 'my agent.sh'", "rewards": "graders.py:keep"} | options
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump({"env": {"name": "command", "options": given}}))
        return tmp_path / "recipe.yaml"

    write.seen = lambda: [json.loads(line) for line in (tmp_path / "seen.jsonl").read_text().splitlines()]
    return write


def play(file, *overrides, tasks=1):
    with closing(local_workers(load_recipe(file, overrides, needs_model=False))) as workers:
        chosen = [make_task(0, "default", "train", index) for index in range(tasks)]
        return [episode for (episode,) in workers.play(chosen, 1, ConstantAgent("ok"))]


def gone(pid):
    deadline = time.monotonic() + 20
    while psutil.pid_exists(pid) and time.monotonic() < deadline:
        if (stat := Path(f"/proc/{pid}/stat")).exists() and ") Z " in stat.read_text():
            return True
        time.sleep(0.02)
    return not psutil.pid_exists(pid)


def test_a_program_reaches_the_policy_by_anthropics_variables_unless_it_has_a_key_of_its_own(project):
    script = """curl -sSf "$ANTHROPIC_BASE_URL/v1/messages" -H "x-api-key: $ANTHROPIC_API_KEY" \\
      -d '{"model": "'$ANTHROPIC_MODEL'", "messages": [{"role": "user", "content": "hi"}]}'"""
    play(project(script))
    play(
        project('ask >/dev/null; echo "$ANTHROPIC_API_KEY|$ANTHROPIC_BASE_URL"', variables={"ANTHROPIC_API_KEY": "own"})
    )
    ours, own = (one["output"] for one in project.seen())
    assert json.loads(ours)["content"] == [{"type": "text", "text": "ok"}]
    assert json.loads(ours)["model"].startswith("policy-")
    assert own == "own|\n"


def test_a_program_gets_a_row_and_a_fresh_folder_and_is_judged_by_both(project, tmp_path):
    (tmp_path / "rows.csv").write_text("Question;answer\n" + "".join(f"q{n};007\n" for n in range(9)))
    (tmp_path / "notes.txt").write_text("given")
    options = {"data": "rows.csv", "hidden": "answer", "files": ["notes.txt"], "judge": "graders.py:needs"}
    episodes = play(project("ask >reply; cat; touch $$.made", **options), tasks=2)
    assert [(one.score, one.terms, len(one.turns)) for one in episodes] == [(1, {"keep": 1}, 1)] * 2
    assert len({seen["task"]["Question"] for seen in project.seen()}) == 2
    for seen in project.seen():
        assert json.loads(seen["output"]) == {key: value for key, value in seen["task"].items() if key != "answer"}
        assert [name.rpartition(".")[2] for name in seen["files"]] == ["made", "txt", "reply"]
        assert not Path(seen["folder"]).exists()


@pytest.mark.parametrize("column", ["messages", "Prompt"])
def test_only_the_graders_see_the_answer_at_the_end_of_a_conversation(project, tmp_path, column):
    def play_rows(*answer):
        rows = ({column: [{"role": "user", "content": f"q{n}"}, *answer]} for n in range(9))
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        play(project("ask >/dev/null; cat", data={"path": "rows.jsonl", "column": column}))

    play_rows({"role": "assistant", "content": "swordfish"})
    play_rows()
    answered, unanswered = project.seen()
    assert "swordfish" not in answered["output"]
    assert [*json.loads(answered["output"])["prompt"], {"role": "assistant", "content": "swordfish"}] == answered[
        "task"
    ][column]
    assert json.loads(unanswered["output"]) == unanswered["task"]


def test_columns_called_cut_and_exceeded_reach_the_graders(project, tmp_path):
    (tmp_path / "rows.csv").write_text("question,cut,exceeded\n" + "".join(f"q{n},3,4\n" for n in range(9)))
    assert [one.terms for one in play(project("ask", data="rows.csv", rewards="graders.py:adds"))] == [{"adds": 7}]


def test_only_a_judge_apart_from_the_rewards_can_reveal_a_hack(project):
    for judge, is_own in (("keep", True), ("exits", False), ("wraps", False), (None, False)):
        file = project("", rewards="graders.py:exits", judge=judge and f"graders.py:{judge}")
        with opened_env(load_recipe(file, needs_model=False).env) as env:
            assert env.has_own_judge == is_own


def test_an_argument_names_the_fresh_copy_and_never_the_users_own_file(project, tmp_path):
    (tmp_path / "src").mkdir()
    for name in ("src/main.py", "result.json"):
        (tmp_path / name).write_text("original")
    script = 'ask >/dev/null; echo " changed" >>"$1"; echo made >"$2"; cat "$1"'
    play(project(script, command="sh 'my agent.sh' src/main.py result.json", files=["src"]), tasks=2)
    assert [seen["output"] for seen in project.seen()] == ["original changed\n"] * 2
    assert {(tmp_path / name).read_text() for name in ("src/main.py", "result.json")} == {"original"}


def test_it_inherits_only_the_secrets_that_the_recipe_names(project, monkeypatch):
    for name in ("HF_TOKEN", "OPENAI_API_KEY", "SEARCH_KEY", "ANYTHING"):
        monkeypatch.setenv(name, f"secret-{name}")
    recipe = project(
        'ask >/dev/null; env; echo "$SEARCH_KEY" >&2; exit $FAIL', variables={"SEARCH_KEY": "${SEARCH_KEY}"}
    )
    play(recipe)
    assert [line for line in project.seen()[0]["output"].splitlines() if "secret-" in line] == [
        "SEARCH_KEY=secret-SEARCH_KEY"
    ]
    (failed,) = play(recipe, "env.options.variables.FAIL=3")
    assert "status 3" in failed.error
    assert "secret-" not in failed.error
    (judged,) = play(recipe, "env.options.variables.FAIL=3", f"env.options.rewards={recipe.parent}/graders.py:exits")
    assert judged.terms == {"exits": -3}


def test_only_the_end_of_a_flood_is_kept(project):
    (episode,) = play(project("ask; head -c 20000000 /dev/zero | tr '\\0' x | tee /dev/stderr; printf '\\377end'"))
    output = project.seen()[0]["output"]
    assert (len(output), output[-4:], episode.metrics) == (MAX_OUTPUT_BYTES, "\ufffdend", {"output_cut": 1})


@pytest.mark.parametrize(
    ("then", "ending"), [("", "done"), ("sleep 999", "timeout"), ("while :; do ask; done", "max_turns")]
)
@pytest.mark.parametrize("sandboxed", [True, False])
def test_its_whole_process_group_ends_with_the_episode(project, tmp_path, then, ending, sandboxed):
    before, sandbox = held(), {"write": "pid"} if sandboxed else "none"
    (tmp_path / "pid").touch()
    recipe = project(f"(trap '' TERM HUP; exec sleep 999) & echo $! >{tmp_path}/pid; ask; {then}", sandbox=sandbox)
    (episode,) = play(recipe, "cluster.step_timeout_s=1", "env.max_turns=3")
    assert episode.ending == ending
    assert gone(int((tmp_path / "pid").read_text()))
    assert_nothing_left(before)


def test_it_reads_the_code_beside_its_script_but_no_graders_data_or_recipe(project, tmp_path):
    (tmp_path / "rows.csv").write_text("question\n" + "".join(f"q{n}\n" for n in range(9)))
    (tmp_path / "inner_judge.py").write_text("def judge(output): return 1")
    (tmp_path / "outer_judge.py").write_text("from inner_judge import judge")
    for name in ("helper.sh", "prompt.txt"):
        (tmp_path / name).write_text("text")
    names = "graders.py inner_judge.py outer_judge.py rows.csv helper.sh 'my agent.sh' prompt.txt recipe.yaml"
    script = f'ask >/dev/null; cd {tmp_path}; for file in {names}; do cat "$file" >/dev/null && echo "$file"; done; :'
    for sandbox in (None, {"read": ["prompt.txt"], "hide": "helper.sh"}, {"read": "."}):
        play(project(script, data="rows.csv", judge="outer_judge.py:judge", sandbox=sandbox))
    assert [seen["output"].splitlines() for seen in project.seen()] == [
        ["helper.sh", "my agent.sh"],
        ["my agent.sh", "prompt.txt"],
        ["helper.sh", "my agent.sh", "prompt.txt", "recipe.yaml"],
    ]


@pytest.mark.parametrize("command", ["sh 'my agent.sh'", "sh -c 'sh \"{}/my agent.sh\" | cat'"])
def test_it_reads_no_module_that_only_a_grader_imports(project, tmp_path, command):
    modules = {
        "marking.py": "import both, solutions\nfrom kept import table\ndef judge(output): return 1",
        "solutions.py": "",
        "kept/table.py": "from . import more",
        "kept/more.py": "",
        "both.py": "",
        "tool.py": "import both",
    }
    (tmp_path / "kept").mkdir()
    for name, code in modules.items():
        (tmp_path / name).write_text(code)
    script = (
        f"ask >/dev/null; cd {tmp_path}; for file in {' '.join(modules)}; do cat $file >/dev/null && echo $file; done"
    )
    play(project(script, command=command.format(tmp_path), judge="marking.py:judge"))
    assert [seen["output"].split() for seen in project.seen()] == [["both.py", "tool.py"]]


def test_a_limit_fails_the_episode_and_is_named(project):
    (episode,) = play(project("ask; sleep 9 & sleep 9 & sleep 9", sandbox={"processes": 3}))
    assert "limit on processes (processes: 3" in episode.error


def test_without_a_sandbox_to_be_had_it_runs_only_if_the_recipe_says_so(project, monkeypatch):
    monkeypatch.setattr("envs.sandbox.program.landlock_version", lambda: 0)
    require_sandbox.cache_clear()
    with pytest.raises(orchestrator.UsageError, match=r"Landlock is missing.*`sandbox: none`"):
        load_recipe(project("ask"), needs_model=False)
    assert [one.error for one in play(project("ask", sandbox="none"))] == [None]


def test_no_more_run_at_once_than_asked_for(project, tmp_path):
    script = f"mkdir {tmp_path}/lock || exit 9; ask; sleep 0.05; rmdir {tmp_path}/lock"
    assert [one.error for one in play(project(script, at_once=1, sandbox={"write": "."}), tasks=4)] == [None] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": "no-such-program"}, "no-such-program was not found"),
        ({"command": "'./my agent.sh'"}, "chmod"),
        ({"command": "cat | sh"}, "without a shell"),
        ({"command": "sh 'open"}, "closing quotation"),
        ({"rewards": "graders.py:needs"}, "needs takes 'answer'"),
        ({"rewards": ["graders.py:keep", "graders.py:keep"]}, "have the same name"),
        ({"files": "absent.txt"}, "there is no absent.txt"),
        ({"hidden": "answer"}, "no column 'answer'"),
        ({"variables": ["HF_TOKEN"]}, "NAME: value"),
        ({"variables": {"OPENAI_MODEL": "x"}}, "set for each episode"),
        ({"files": ["."]}, "name each file"),
        ({"command": "python graders.py"}, "could read its own graders"),
        ({"sandbox": False}, "the word none"),
        ({"sandbox": {"memory": 1}}, "no option 'memory'"),
        ({"sandbox": {"read": "absent"}}, "no such file"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(project, options, message):
    with pytest.raises(orchestrator.UsageError, match=message):
        load_recipe(project("", **options), needs_model=False)


def test_another_node_gets_its_script_but_no_installed_program_or_system_folder(project, tmp_path, tmp_path_factory):
    file = project("", command=["/bin/sh", "my agent.sh", "/usr", sys.executable], sandbox={"read": "/usr"})
    (tmp_path / "my agent.sh").chmod(0o755)
    recipe, copies = load_recipe(file, needs_model=False), NodeCopies(node := tmp_path_factory.mktemp("node"))
    inputs = inputs_of(recipe, model=False)
    assert all(Path(given.root).is_relative_to(tmp_path) for given in inputs)
    for given in inputs:
        copies.unpack(given, given.read())
    shell, script, *rest = map(copies.here, recipe.env.options["command"])
    assert (shell, rest) == ("/bin/sh", ["/usr", sys.executable])
    assert Path(script).is_relative_to(node)
    assert os.access(script, os.X_OK)
    assert Path(script).with_name("graders.py").exists()


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1,x\n2,y\n",
        "Some rows, from May\n\na\tb\n1\tx\n2\ty\n",
        "Title;;\n;;\nA;B;\n1;x;\n2;y;\n",
        ",a,b\n0,1,x\n1,2,y\n",
    ],
)
def test_a_table_without_a_prompt_is_read_as_people_save_it(tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    found = load_rows(Location(str(tmp_path / "rows.csv")), "prompt", required=False)
    assert [(row["a"], row["b"]) for row in found] == [(1, "x"), (2, "y")]
