import asyncio
import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest
import requests
import uvicorn
from openenv.core import GenericEnvClient

from envs import Action, Step
from envs.runtime.loading import import_source
from orchestrator.commands.openenv_server import build_app
from orchestrator.commands.preflight import load_recipe
from orchestrator.commands.train import train
from orchestrator.core.episodes import Ending, Rank
from orchestrator.core.errors import UsageError
from orchestrator.credit.objective import Objective
from orchestrator.rollout.agents import ConstantAgent, RandomAgent
from orchestrator.rollout.env_factory import opened_env
from orchestrator.rollout.worker import local_workers
from orchestrator.tasks.source import make_task
from tests.orchestrator.commands import guessing_server
from tests.orchestrator.commands.guessing_server import Guessing
from tests.support import TOYS, rows, toy_recipe

TASKS = [make_task(0, "default", "train", index) for index in range(6)]
GRADERS = """
from envs import Env, GraderFailed, Observation, Step
from rewards import Kind

def moody(completions, log_extra, trainer_state, **_):
    if "down" in completions:
        raise ConnectionError
    if "broken" in completions:
        raise KeyError
    log_extra("mood", ["fine"] * len(completions))
    return [None if one == "unsure" else trainer_state.max_steps for one in completions]

class Judged(Env):
    terms = {"right": Kind.BASE}

    def reset(self, task):
        return Observation("Go.")

    def step(self, action):
        if action == "own":
            raise ConnectionError
        raise GraderFailed from (ConnectionError() if action == "down" else KeyError())
"""


@contextmanager
def running(app):
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def recipe_for(name, *overrides, **options):
    return load_recipe({"env": {"name": name, "options": options}}, overrides, needs_model=False)


def played(recipe, reply, stage="default"):
    with closing(local_workers(recipe)) as workers:
        [[episode]] = workers.play([make_task(0, stage, "train", 0)], 1, ConstantAgent(reply))
    return episode


def losing(app, is_lost):
    """Wrap an app so that it drops a WebSocket at each message for which `is_lost` is true."""

    async def run(scope, receive, send):
        async def received():
            message = await receive()
            if message["type"] == "websocket.receive" and is_lost(json.loads(message["text"])):
                await send({"type": "websocket.close"})
                return {"type": "websocket.disconnect", "code": 1000}
            return message

        await app(scope, received, send)

    return run


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with graders and with tasks for `prompts` and `code`."""
    test = "assert add(1, 2) == 3"
    tasks = ({"prompt": f"Task {number}. {test}", "tests": test} for number in range(9))
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    (tmp_path / "graders.py").write_text(GRADERS)
    monkeypatch.setattr("envs.runtime.errors.OUTAGE_PAUSES_S", (0, 0, 0))
    return tmp_path


def play(url, agent, replicas=2, **options):
    with closing(local_workers(recipe_for("openenv", url=url, **options))) as workers:
        return [episode for group in workers.play(TASKS, replicas, agent) for episode in group]


def connections_to(url):
    own = psutil.Process().net_connections()
    return sum(one.status == "ESTABLISHED" and str(one.raddr.port) == url.rpartition(":")[2] for one in own)


def test_the_command_serves_on_loopback_and_passes_openenvs_validator():
    command = [sys.executable, "-m", "orchestrator", "serve", "quickstart", "--port", "0"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving on")).split()[-1]
            assert {one.laddr.ip for one in server.net_connections()} == {"127.0.0.1"}
            validator = Path(sys.executable).with_name("openenv")
            report = subprocess.run([validator, "validate", "--url", url, "--json"], capture_output=True, text=True)
            assert (report.returncode, json.loads(report.stdout)["passed"]) == (0, True)
        finally:
            server.terminate()
        assert "Traceback" not in server.stderr.read()


def test_a_port_in_use_is_bad_usage(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, message = cli("serve", "quickstart", "--port", taken.getsockname()[1])
    assert (status, "cannot listen there" in message) == (2, True)


def test_openenvs_clients_play_side_by_side_and_see_no_hidden_truth():
    with (
        running(build_app(recipe_for(f"{TOYS}:Secretive"), 8)) as url,
        GenericEnvClient(base_url=url).sync() as first,
        GenericEnvClient(base_url=url).sync() as second,
    ):
        seen = [first.reset(seed=1), second.reset(), first.state(), first.step({"text": "wait"})]
        assert (first.state()["step_count"], second.state()["step_count"]) == (1, 0)
        with pytest.raises(RuntimeError, match="did you mean 'wait'"):
            second.step({"text": "wiat"})
        with pytest.raises(RuntimeError, match="raised KeyError") as failure:
            second.step({"text": "crash"})
        with pytest.raises(RuntimeError, match="reset first"):
            second.step({"text": "wait"})
        with pytest.raises(RuntimeError, match="there is no 'hard'"):
            second.reset(stage="hard")
        seen += [
            requests.get(url + route, timeout=9).text for route in ("/state", "/metadata", "/schema", "/drillyard")
        ]
        assert "swordfish" not in repr([seen, failure.value])
        last = first.step({"text": "stop"})
        assert (last.done, last.reward, last.observation["score"]) == (True, 3, 1)


@pytest.mark.parametrize("name", ["umbra", "datacentric"])
def test_bundled_environments_play_the_same_through_the_server(name):
    recipe = recipe_for(name)
    tasks = [make_task(0, recipe.curriculum.stages[0], "eval", index) for index in range(2)]
    with running(build_app(recipe, 8)) as url:
        remote = recipe_for("openenv", url=url)
        assert (remote.reward, remote.curriculum) == (recipe.reward, recipe.curriculum)
        with closing(local_workers(recipe)) as here, closing(local_workers(remote)) as there:
            assert there.play(tasks, 2, RandomAgent(0)) == here.play(tasks, 2, RandomAgent(0))


def test_served_graders_end_an_episode_as_local_ones_do(project):
    grader = f"{project}/graders.py:moody"
    prompts = recipe_for("prompts", data=f"{project}/tasks.jsonl", rewards=grader)
    for recipe, endings in (
        (prompts, {"fine": "done", "unsure": "unrewarded", "down": "outage", "broken": "grader_failed"}),
        (recipe_for(f"{project}/graders.py:Judged"), {"down": "outage", "broken": "grader_failed", "own": "error"}),
    ):
        with running(build_app(recipe, 8)) as url:
            for reply, ending in endings.items():
                here, there = played(recipe, reply), played(recipe_for("openenv", url=url), reply)
                assert (there.ending, there.score, there.turns) == (here.ending, here.score, here.turns)
                assert there.ending == ending


def test_served_code_allows_as_many_tries_as_local_code_also_in_a_mix(project):
    code = {"name": "code", "options": {"data": f"{project}/tasks.jsonl"}}
    members = {"code": code, "toy": {"name": f"{TOYS}:Secretive"}}
    with running(build_app(recipe_for("mix", envs=members), 8)) as url:
        for overrides, turns in (((), 1), (("env.max_turns=2",), 2)):
            there = played(recipe_for("openenv", *overrides, url=url), "add = max", "code")
            assert there == played(recipe_for("mix", *overrides, envs=members), "add = max", "code")
            assert (len(there.turns), there.terms) == (turns, {"code/tests": 0})
        with opened_env(recipe_for("openenv", url=url).env) as env:
            assert [env.for_stage(stage).has_own_judge for stage in members] == [False, True]
        with GenericEnvClient(base_url=url).sync() as client:
            client.reset(stage="code")
            last = client.step({"text": "add = max"})
        assert (last.done, last.observation["terms"]) == (True, {"code/tests": 0})
        assert last.observation["notes"] == {}


def test_the_servers_limit_on_turns_holds_for_every_client():
    recipe = recipe_for(f"{TOYS}:Secretive", "env.max_turns=2")
    with running(build_app(recipe, 8)) as url:
        there = played(recipe_for("openenv", url=url), "wait")
        assert (there, there.rank) == (played(recipe, "wait"), Rank.CUT_OFF)
        assert "has env.max_turns=2" in played(recipe_for("openenv", "env.max_turns=3", url=url), "wait").error
        with GenericEnvClient(base_url=url).sync() as client:
            client.reset()
            steps = [client.step({"text": "wait"}) for _ in range(2)]
        assert [(one.done, one.observation["truncated"]) for one in steps] == [(False, False), (True, True)]


def test_a_served_environment_gets_all_of_an_action(monkeypatch):
    seen, recipe = [], recipe_for(f"{TOYS}:Secretive")
    action = Action("stop", raw=" stop<x>", plain=" stop", token_ids=(4, 5), cut_off=True, usage=(3, 2))

    async def play_one(env):
        await env.reset(TASKS[0])
        await env.step(action)

    toy = import_source(str(TOYS)).Secretive
    monkeypatch.setattr(toy, "step", lambda _, given: seen.append(given) or Step(done=True, score=1))
    with running(build_app(recipe, 8)) as url, opened_env(recipe_for("openenv", url=url).env) as env:
        asyncio.run(play_one(env))
    assert [(one, vars(one)) for one in seen] == [(action, vars(action))]


def test_a_server_is_described_anew_for_each_recipe_but_not_for_each_instance():
    apps = [build_app(recipe_for(f"{TOYS}:Secretive"), 8), guessing_server.app(8)]

    async def latest(scope, receive, send):
        await apps[-1](scope, receive, send)

    with running(latest) as url:
        assert "reward" in recipe_for("openenv", url=url).reward.weights
        apps.pop()
        recipe = recipe_for("openenv", url=url)
    with opened_env(recipe.env) as env:
        assert list(env.terms) == ["stopped"]


def test_a_deterministic_run_through_the_server_equals_the_one_in_process(tmp_path, tiny):
    settings = "cluster.deterministic=true", "reward.constraints.slips.limit=0"
    train(recipe := toy_recipe(tmp_path, tiny(), *settings), tmp_path / "here")
    with running(build_app(recipe, 64)) as url:
        train(toy_recipe(tmp_path, tiny(), *settings, "env.name=openenv", f"env.options.url={url}"), tmp_path / "there")
    for file in ("model/adapter_model.safetensors", "episodes/step-000003.parquet", "evals.jsonl"):
        assert (tmp_path / "there" / file).read_bytes() == (tmp_path / "here" / file).read_bytes()


def test_it_trains_on_a_foreign_server_and_leaves_no_connection(tmp_path, tiny):
    with running(guessing_server.app(64)) as url:
        options = {"url": url, "observation": "{hint}", "choices": "options", "score": "won"}
        options["stages"] = {"one": {"top": 1}}
        settings = "env.name=openenv", f"env.options={json.dumps(options)}", "steps=8"
        summary = train(toy_recipe(tmp_path, tiny(), *settings), tmp_path / "run")
        time.sleep(0.2)
        assert connections_to(url) == 0
    assert rows(tmp_path / "run" / "metrics.jsonl")[0]["return"] < 1.5 < summary["after"]["return"]
    assert rows(tmp_path / "run" / "metrics.jsonl")[-1]["score"] > 0.9
    assert rows(tmp_path / "run" / "samples.jsonl")[0]["observation"] == "From 1 to 1."


def test_replies_become_actions_in_three_ways_and_a_bad_one_is_the_agents_fault():
    with running(guessing_server.app(64)) as url:
        plain = play(url, ConstantAgent("2"), score=[-1, 2])
        assert {(episode.terms["reward"], episode.score) for episode in plain} == {(2, 1), (-1, 0)}
        assert plain[0].turns[0].observation == "hint: From 1 to 3.\noptions: [1, 2, 3]\nwon: false"
        as_json = play(url, ConstantAgent('{"number": 2}'), action="json")
        named = play(url, ConstantAgent("two"), choices={"one": {"number": 1}, "two": {"number": 2}})
        assert [one.terms for one in as_json] == [one.terms for one in named] == [one.terms for one in plain]
        assert as_json[0].score is None
        for options in ({}, {"action": "json"}):
            episodes = play(url, ConstantAgent("many"), score="won", **options)
            assert {(one.failed, one.score, one.terms["invalid"]) for one in episodes} == {(False, 0, -1)}
        assert all(episode.failed for episode in play(url, ConstantAgent("13")))  # the server's fault


def test_an_unreadable_reply_ranks_below_finishing_but_is_no_failure():
    with running(guessing_server.app(8)) as url:
        recipe = recipe_for("openenv", "reward.weights.reward=10", url=url)
        junk, lost = played(recipe, "many"), played(recipe, "9")
        with running(build_app(recipe, 8)) as relay:
            assert played(recipe_for("openenv", url=relay), "many").ending is Ending.FORFEITED
    assert (junk.ending, junk.failed, lost.terms) == (Ending.FORFEITED, False, {"reward": -1})
    (_, [for_junk]), (_, [for_losing]) = Objective(recipe.reward).rewarded([[junk, lost]], 1.0).episodes
    assert sum(for_junk) < sum(for_losing) == -10


def test_stalling_without_any_reward_ranks_below_finishing():
    with running(guessing_server.app(8)) as url:
        recipe = recipe_for("openenv", "env.max_turns=2", url=url)
        stalled, lost = played(recipe, "0"), played(recipe, "9")
    assert (stalled.terms, stalled.rank, lost.terms, lost.rank) == ({}, Rank.CUT_OFF, {"reward": -1}, Rank.FINISHED)


def test_a_score_that_repeats_the_reward_is_no_judge_of_its_own():
    with running(guessing_server.app(8)) as url:
        for score, is_own in (("won", True), ([-1, 2], False), (None, False)):
            with opened_env(recipe_for("openenv", url=url, score=score).env) as env:
                assert env.has_own_judge == is_own


@pytest.mark.parametrize("retries", [0, 2])
@pytest.mark.parametrize(
    ("lost_at", "ending"), [("reset", Ending.OUTAGE), ("step", Ending.OUTAGE), ("reply", Ending.ERROR)]
)
def test_a_lost_server_is_an_outage_unless_only_the_reply_loses_it(monkeypatch, retries, lost_at, ending):
    monkeypatch.setattr("envs.adapters.session._RETRY_PAUSE_S", 0)
    kinds = set()

    def is_lost(message):
        kinds.add(message["type"])
        return message["type"] == "step" if lost_at == "reply" else lost_at in kinds

    with running(losing(guessing_server.app(8), is_lost)) as url:
        episode = played(recipe_for("openenv", url=url, retries=retries, score="won"), "2")
    blamed = ending is Ending.ERROR
    assert (episode.ending, episode.trainable, episode.score) == (ending, blamed, 0 if blamed else None)


def test_an_episode_that_is_cut_off_keeps_its_scaled_reward():
    with running(guessing_server.app(64)) as url:
        settings = {"env": {"name": "openenv", "max_turns": 1, "options": {"url": url, "score": [-1, 1]}}}
        with closing(local_workers(load_recipe(settings, needs_model=False))) as workers:
            assert {episode.score for (episode,) in workers.play(TASKS, 1, ConstantAgent("9"))} == {0.25}


def test_replicas_take_turns_on_a_server_with_one_session(monkeypatch, caplog):
    with running(guessing_server.app(64)) as roomy, running(guessing_server.app(1)) as cramped:
        expected = play(roomy, RandomAgent(0), choices="options")
        assert {one.failed for one in expected} == {False}
        assert play(cramped, RandomAgent(0), choices="options") == expected
        monkeypatch.setattr(Guessing, "fickle", True)
        errors = [one.error for one in play(cramped, RandomAgent(0), choices="options") if one.failed]
        assert "played the same seed and actions differently" in errors[0]
        assert "starts one seed in different ways" in caplog.text


def test_a_stalled_step_is_tried_again_and_then_fails_its_episode(monkeypatch):
    with running(guessing_server.app(64)) as url:
        expected = play(url, ConstantAgent("2"), 1)
        monkeypatch.setattr(Guessing, "stalls", 1)
        assert (play(url, ConstantAgent("2"), 1, timeout_s=0.5), Guessing.stalls) == (expected, 0)
        monkeypatch.setattr(Guessing, "stalls", 100)
        errors = [one.error for one in play(url, ConstantAgent("2"), 1, timeout_s=0.5, retries=1) if one.failed]
        assert "no answer in 0.5 s, after 1 retries" in errors[0]


def test_a_wrong_mapping_or_address_is_refused_before_training():
    with running(guessing_server.app(1)) as url:
        for options, message in [
            ({"action": {"nmber": "{text}"}}, "action: the server has no field 'nmber'"),
            ({"action": {"number": 1}}, "put .*text.* where"),
            ({"action": {"metadata": {"said": "{text}"}}}, "requires the field 'number'"),
            ({"observation": "{hnt}"}, "observation: the server has no field 'hnt'"),
            ({"choices": [True, False]}, "put them in quotes"),
            ({"score": [1, 0]}, "score: name a field"),
        ]:
            with pytest.raises(UsageError, match=message):
                recipe_for("openenv", url=url, **options)
    with pytest.raises(UsageError, match="does not answer"):
        recipe_for("openenv", url=url, retries=0)
