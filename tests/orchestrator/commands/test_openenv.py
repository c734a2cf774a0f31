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

from envs.adapters.openenv import _fetch
from orchestrator.commands.openenv_server import build_app
from orchestrator.commands.preflight import load_recipe
from orchestrator.commands.train import train
from orchestrator.core.errors import UsageError
from orchestrator.rollout.agents import ConstantAgent, RandomAgent
from orchestrator.rollout.worker import local_workers
from orchestrator.tasks.source import make_task
from tests.orchestrator.commands import guessing_server
from tests.orchestrator.commands.guessing_server import Guessing
from tests.support import TOYS, rows, toy_recipe

TASKS = [make_task(0, "default", "train", index) for index in range(6)]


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
            _fetch.cache_clear()


def recipe_for(name, **options):
    return load_recipe({"env": {"name": name, "options": options}}, needs_model=False)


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
