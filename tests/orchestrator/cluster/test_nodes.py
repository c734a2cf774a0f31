import json
import os
import shutil
import signal

import psutil
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from orchestrator.backends.selection import backend_for
from orchestrator.client import TrainingClient
from orchestrator.cluster import models, transfer
from orchestrator.cluster.resources import read_capacity
from orchestrator.cluster.roles import ProcessRank
from orchestrator.cluster.shipping import InputFiles, inputs_of
from orchestrator.commands.plan import advising_on_memory
from orchestrator.commands.preflight import load_recipe
from orchestrator.commands.train import train
from orchestrator.core.errors import RunError
from orchestrator.runs.folder import RunFolder
from tests.orchestrator.cluster.nodes import STORE, ended, inside, node_of, pid_of, several_nodes, train_with
from tests.orchestrator.cluster.quiet import addresses_beyond_loopback
from tests.support import assert_same_run, rows, stop_at, toy_recipe

pytestmark = pytest.mark.ray
NODE = {"num_cpus": 2, "num_gpus": 2}
EXACT = (
    "cluster.deterministic=true",
    "checkpoint.every=2",
    "algorithm={schedule: cosine, kl: 0.1, groups: 3}",
    "adversary.rounds=2",
    "reward.constraints.slips.limit=0",
    "curriculum={window: 6, promote_at: 0}",
)


@pytest.fixture(scope="module", autouse=True)
def nodes():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # Ray would refuse more GPUs than it lists.
        with several_nodes(NODE, NODE) as cluster:
            yield cluster


@pytest.fixture(autouse=True)
def _gpus_only_for_placement(monkeypatch):
    """The nodes' GPUs are only numbers, so the models are not told of them, and compute on the CPU."""
    monkeypatch.setattr(models, "ProcessRank", lambda gpu, **rest: ProcessRank(**rest))


def weights_in(actor):
    return inside(
        actor, lambda self: b"".join(w.detach().numpy().tobytes() for w in self._engine._model.weights.values())
    )


def test_samplers_and_learners_on_gpus_of_their_own_equal_one_process(tmp_path, tiny):
    import ray

    seen = []

    def look(record, client):
        if record["step"] == 1:
            actors = [*client.learners.learners, *client.learners.samplers]
            assert len({inside(one, lambda self: (self.node(), *ray.get_gpu_ids())) for one in actors}) == len(actors)
            assert all(inside(one, lambda _: len(ray.get_gpu_ids())) == 1 for one in actors)
            visible = [next(iter(client.workers.actors)), *actors]
            visible = [inside(one, lambda _: os.environ["CUDA_VISIBLE_DEVICES"]) for one in visible]
            assert [len(gpus) for gpus in visible] == [0, 1, 1, 1, 1]
            assert len({inside(one, lambda _: ray.util.get_current_placement_group().id) for one in actors[:2]}) == 1
            assert addresses_beyond_loopback([psutil.Process(pid_of(one)) for one in actors]) == set()
            sent = inside(actors[0], lambda self: len(self._engine.piece(0)["weights.safetensors"]))
            assert sent < (tiny() / "model.safetensors").stat().st_size / 4
        first, second = (weights_in(one) for one in client.learners.learners)
        assert first == second
        seen.append(first)

    settings = *EXACT, "steps=4", "algorithm.average=sequence", "env.options.free_text=true"
    train(toy_recipe(tmp_path, tiny(), *settings, env="Heckled"), tmp_path / "one")
    spread = "cluster={env_workers: 2, samplers: 2, learners: 2}"
    train_with(toy_recipe(tmp_path, tiny(), *settings, spread, env="Heckled"), tmp_path / "many", look)
    assert_same_run(tmp_path / "many", tmp_path / "one")
    one, many = (rows(tmp_path / name / "metrics.jsonl") for name in ("one", "many"))
    for key in ("grad_norm", "loss", "entropy"):
        assert [row[key] for row in many] == pytest.approx([row[key] for row in one], rel=1e-3, abs=1e-6)
    assert max(row["logprob_gap"] for row in many) < 1e-3
    assert len(set(seen)) == 4


def test_a_run_outlives_dead_and_hung_actors_and_a_node(tmp_path, tiny, nodes):
    hurt = []

    def send(actor, number):
        hurt.append(psutil.Process(pid_of(actor)))
        hurt[-1].send_signal(number)

    def lose_the_learners_node(client):
        nodes.remove_node(node_of(nodes, client.learners.learners[0]), allow_graceful=False)
        nodes.add_node(**NODE, **STORE)

    blows = {
        1: lambda client: send(next(iter(client.workers.actors)), signal.SIGKILL),
        2: lambda client: send(next(iter(client.workers.actors)), signal.SIGSTOP),
        3: lambda client: send(client.learners.samplers[0], signal.SIGSTOP),
        5: lambda client: send(client.learners.learners[0], signal.SIGKILL),
        7: lose_the_learners_node,
    }

    def strike(record, client):
        blows.pop(record["step"], lambda _: None)(client)

    settings = *EXACT, "steps=9"
    train(toy_recipe(tmp_path, tiny(), *settings, env="Heckled"), tmp_path / "calm")
    spread = "cluster={env_workers: 2, samplers: 1, step_timeout_s: 2, actor_timeout_s: 10}"
    train_with(toy_recipe(tmp_path, tiny(), *settings, spread, env="Heckled"), tmp_path / "hurt", strike)
    assert_same_run(tmp_path / "hurt", tmp_path / "calm")
    metrics = rows(tmp_path / "hurt" / "metrics.jsonl")
    assert max(row["logprob_gap"] for row in metrics) < 1e-3  # the sampler has the weights, after each restart too
    for key in ("replaced_workers", "replaced_samplers", "replayed_groups", "learner_restarts"):
        assert sum(row[key] for row in metrics) > 0
    assert all(map(ended, hurt))


def test_a_reserved_gpu_that_torch_cannot_use_stops_the_run(tmp_path, tiny, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("torch can use this machine's GPU")
    monkeypatch.setattr(models, "ProcessRank", ProcessRank)
    with pytest.raises(RunError, match=r"a GPU that torch \S+ cannot use.*cluster.device=cpu"):
        train(toy_recipe(tmp_path, tiny(), "cluster.env_workers=1"), tmp_path / "run")


def test_a_learner_is_restarted_only_so_often(tmp_path, tiny):
    recipe = toy_recipe(tmp_path, tiny(), "cluster={env_workers: 1, max_restarts: 0, device: cpu}")
    said = r"a learner was lost.*SYSTEM_ERROR.*cluster.max_restarts.*If memory was the cause: `drillyard plan` expects"
    with pytest.raises(RunError, match=said), advising_on_memory(recipe):
        train_with(
            recipe, tmp_path / "run", lambda _, client: os.kill(pid_of(client.learners.learners[0]), signal.SIGKILL)
        )


def test_overlap_bounds_staleness_passes_a_stuck_episode_and_learns(tmp_path, tiny):
    settings = "cluster={env_workers: 2, samplers: 1, max_staleness: 2, step_timeout_s: 4000}", "steps=40"
    tasks = "env.options.straggler=1", "curriculum.stages=easy", "policy.history=last", "eval.episodes=16"
    summary = train(toy_recipe(tmp_path, tiny(), *settings, *tasks, "algorithm.lr=3e-3", env="Slow"), tmp_path / "run")
    metrics = rows(tmp_path / "run" / "metrics.jsonl")
    assert 0 < max(row["staleness/max"] for row in metrics) <= 2
    assert sum(row["staleness/discarded"] for row in metrics) >= 1
    table = pq.read_table(tmp_path / "run" / "episodes").to_pylist()
    indices = [row["task_index"] for row in table if row["replica"] == row["turn"] == 0]
    assert (len(set(indices)), len(indices), 1 in indices) == (160, 160, False)
    assert summary["before"]["score"] < 0.7 < 0.9 < summary["after"]["score"]


def test_nodes_without_the_drivers_disk_get_the_users_files(project, tmp_path, monkeypatch):
    recipe = load_recipe(project / "recipe.yaml", ["cluster.env_workers=1"])
    parcels = {model: inputs_of(recipe, model=model) for model in (True, False)}
    contents = {parcel.root: parcel.read() for own in parcels.values() for parcel in own}
    monkeypatch.setattr("orchestrator.cluster.supervisor.inputs_of", lambda _, model: parcels[model])
    monkeypatch.setattr(InputFiles, "read", lambda parcel: contents[parcel.root])
    # The driver has read them. From here on the disk is what another machine might have.
    shutil.rmtree(project / "tiny")
    (project / "neighbour.py").unlink()
    (project / "data.txt").rename(tmp_path / "moved.txt")
    (project / "data.txt").write_text("Another file under the same name.")
    train(recipe, tmp_path / "run")
    assert set(pq.read_table(tmp_path / "run" / "episodes")["instructions"].to_pylist()) == {"From the data file."}
    adapter = json.loads((tmp_path / "run" / "model" / "adapter_config.json").read_text())
    assert adapter["base_model_name_or_path"] == str(project / "tiny")


@pytest.mark.parametrize("shared", [True, False])
def test_learners_save_and_load_checkpoints_with_or_without_the_drivers_disk(tmp_path, tiny, monkeypatch, shared):
    asked, call = [], models._folder_end
    monkeypatch.setattr(models, "_folder_end", lambda actor: lambda *args: asked.append(args) or call(actor)(*args))
    if not shared:
        monkeypatch.setattr(transfer, "stamped", lambda folder: InputFiles(str(folder), {"/on/no/node": (0, 0)}))
    spread = f"cluster={{env_workers: 1, learners: {1 if shared else 2}}}"
    train(toy_recipe(tmp_path, tiny(), "cluster.deterministic=true", "steps=2"), tmp_path / "calm")
    with pytest.raises(KeyboardInterrupt):
        train(
            toy_recipe(tmp_path, tiny(), "cluster.deterministic=true", "steps=2", "checkpoint.every=1"),
            tmp_path / "run",
            on_step=stop_at(2),
        )
    train(toy_recipe(tmp_path, tiny(), "cluster.deterministic=true", "steps=2", spread), tmp_path / "run", resume=True)
    assert_same_run(tmp_path / "run", tmp_path / "calm")
    saved = [RunFolder(tmp_path / name).checkpoints.latest().folder for name in ("run", "calm")]
    torch.testing.assert_close(*(load_file(folder / "optimizer.safetensors") for folder in saved), atol=1e-5, rtol=0)
    assert {call[0] for call in asked} == (
        {"copy_for"} if shared else {"copy_for", "append", "sizes", "read", "remove"}
    )
    assert len({call[1].parent for call in asked if call[0] == "append"}) == (not shared)  # both are on one node


def test_a_request_fails_at_once_unless_an_autoscaler_may_meet_it(tmp_path, tiny, caplog):
    import ray
    from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig

    recipe = toy_recipe(tmp_path, tiny(), "cluster={env_workers: 1, learners: 4, samplers: 2}")
    with (
        pytest.raises(RunError, match=r"needs 3.25 CPUs and 6 GPUs, but the cluster has \d CPUs"),
        TrainingClient(recipe),
    ):
        pass
    with pytest.raises(RunError, match="needs 3 GPUs on one node, but no node has more than 2"):
        read_capacity().check([{"GPU": 3}])
    group = NodeGroupConfig(name="gpus", resources={"CPU": 2, "GPU": 2}, max_count=4)
    report = ray._private.worker.global_worker.gcs_client.report_cluster_config
    report(ClusterConfig(node_group_configs=[group]).SerializeToString())
    capacity = read_capacity()
    capacity.check(capacity.bundles(recipe, backend_for(recipe).training_roles(recipe)))
    assert "Waiting for the autoscaler: the run needs 3.25 CPUs and 6 GPUs" in caplog.text
    with pytest.raises(RunError, match="can grow to 8 CPUs and 8 GPUs"):
        capacity.check([{"GPU": 9}])
