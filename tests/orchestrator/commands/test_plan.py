import json
import re
import shutil

import pytest
import yaml
from transformers import AutoConfig

from orchestrator.commands.train import train
from orchestrator.core.errors import RunError
from tests.families import save_classifier
from tests.support import ROOT, load_model, toy_recipe, write_recipe

EIGHT = "--gpus", 8, "--gpu-memory", "80GB"


@pytest.fixture(scope="module")
def seven_billion(tmp_path_factory):
    """The config of a model with the sizes of Qwen2.5-7B, and nothing else."""
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    heads = {"num_attention_heads": 28, "num_key_value_heads": 4, "dtype": "bfloat16"}
    AutoConfig.for_model("qwen2", **sizes, **heads).save_pretrained(folder := tmp_path_factory.mktemp("7b"))
    return f"policy.model={folder}"


def planned(cli, *args):
    status, out, stderr = cli("plan", *args, "--json")
    assert status in (0, 1), stderr
    assert json.loads(out)["fits"] == (status == 0)
    return json.loads(out)


@pytest.mark.parametrize("recipe", ["qwen-7b", "qwen-7b-full"])
def test_the_bundled_recipes_fit_eight_gpus_with_one_actor_on_each(cli, seven_billion, recipe):
    plan = planned(cli, recipe, seven_billion, *EIGHT)
    assert (plan["fits"], plan["advice"]) == (True, [])
    assert sorted(one["device"] for one in plan["actors"] if one["weights"]) == [f"cuda:{n}" for n in range(8)]
    assert {round(one["weights"] / 1e9) for one in plan["actors"] if one["role"] == "sampler"} == {15}
    assert "It fits." in cli("plan", recipe, seven_billion, *EIGHT)[1]


def test_the_job_for_seven_billion_weights_describes_machines_that_fit(cli, seven_billion):
    job = yaml.safe_load((ROOT / "experiments" / "kuberay" / "rayjob-7b.yaml").read_text())["spec"]
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    machine = "--cpus", limits["cpu"], "--memory", limits["memory"] + "B", "--gpus", limits["nvidia.com/gpu"]
    assert planned(cli, job["entrypoint"].split()[2], seven_billion, *machine, "--gpu-memory", "80GB")["fits"]


def test_each_piece_of_advice_makes_it_fit(cli, seven_billion):
    args = "qwen-7b-full", seven_billion, "cluster.shard=none", *EIGHT
    plan = planned(cli, *args)
    assert "A learner would need" in plan["problems"][0]
    assert any("cluster.shard=fsdp" in line for line in plan["advice"])
    for line in plan["advice"]:
        assert planned(cli, *args, *re.match(r"With (.*), it fits", line)[1].split())["fits"]
    (hopeless,) = planned(cli, "qwen-7b-full", seven_billion, "--gpus", 1, "--gpu-memory", "1GB", "--memory", "1GB")[
        "advice"
    ]
    assert "No setting makes it fit" in hopeless


def test_weights_are_counted_from_the_config_and_reward_models_have_their_place(cli, tmp_path, tiny, tokenizer_with):
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(tiny() / "config.json", bare)
    (learner,) = planned(cli, write_recipe(tmp_path, bare), "policy.lora=null")["actors"]
    size = sum(weight.nbytes for weight in load_model(tiny(), lora=None).trainable.values())
    assert (learner["weights"], learner["optimizer"]) == (size, 3 * size)

    (tmp_path / "rows.jsonl").write_text("".join(f'{{"prompt": "colour {n}"}}\n' for n in range(9)))
    options = {"data": "rows.jsonl", "rewards": [str(save_classifier(tmp_path / "judge", tokenizer_with()))]}
    (tmp_path / "judged.yaml").write_text(json.dumps({"env": {"name": "prompts", "options": options}}))
    plan = planned(cli, tmp_path / "judged.yaml", f"policy.model={bare}", "--gpus", 2, "--gpu-memory", "8GB")
    assert {one["role"]: one["device"] for one in plan["actors"] if one["weights"]} == {
        "learner": "cuda:0",
        "reward models": "cuda:1",
    }


@pytest.mark.parametrize("flags", [("--gpus", 2), ("--memory", "80"), ("--gpus", 1, "--gpu-memory", "lots")])
def test_a_cluster_that_is_badly_described_is_refused(cli, tmp_path, tiny, flags):
    status, _, stderr = cli("plan", write_recipe(tmp_path, tiny()), *flags)
    assert (status, "80GB" in stderr) == (2, True)


def test_running_out_of_memory_gives_advice(tmp_path, tiny):
    import torch

    with pytest.raises(RunError, match=r"(?s)ran out of memory.*can't allocate.*policy.gradient_checkpointing=true"):
        train(toy_recipe(tmp_path, tiny()), tmp_path / "run", on_step=lambda _: torch.empty(2**50))


def test_an_agent_is_planned_for_its_experts_turns(cli, seven_billion):
    assert planned(cli, "qwen-7b", seven_billion, *EIGHT)["tokens"]["rest"] > 3 * 512


def test_an_environment_that_fails_on_random_replies_is_planned_for_one_turn(cli, tmp_path, tiny):
    (tmp_path / "strict.py").write_text(
        "import json\nfrom envs import Env, Observation\n"
        "from rewards import Kind\n"
        "class Strict(Env):\n"
        "    terms = {'right': Kind.BASE}\n"
        "    def reset(self, task): return Observation('word ' * 700)\n"
        "    def step(self, action): return json.loads(action)\n"
    )
    (tmp_path / "recipe.yaml").write_text("env: {name: 'strict.py:Strict'}")
    tokens = planned(cli, tmp_path / "recipe.yaml", f"policy.model={tiny()}", "policy.max_new_tokens=9")["tokens"]
    assert (tokens["prompt"] > 1000, tokens["rest"]) == (True, 9)
