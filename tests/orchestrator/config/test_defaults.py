"""There is one set of defaults, and the frozen bridges refuse keys that they were not told of."""

import json

import pytest

from orchestrator.backends.selection import backend_for
from orchestrator.commands.preflight import load_recipe
from orchestrator.config.reading import flatten, merged, nested
from orchestrator.config.schema import AlgorithmConfig, EnvConfig, Lora, Recipe, Section
from orchestrator.core.errors import UsageError
from tests.support import TOYS

DEEP_LLAMA = {"model_type": "llama", "hidden_size": 576, "num_hidden_layers": 30}
STARTS = [
    {},
    {"steps": 400, "policy.lora.rank": 4, "algorithm.lr": 0.01},
    {"policy.lora.alpha": 5, "policy.lora.top_layers": 3, "algorithm.optimizer": "adam"},
    {"policy.lora.targets": ["all-linear"], "algorithm.scale": "success", "eval.samples": 2},
    {"policy.lora": None, "algorithm.name": "ppo"},
    {"algorithm.name": "ppo", "algorithm.loss": "cispo"},
    {"algorithm.loss": "gspo"},
    {"algorithm.advantage": "leave_one_out"},
    {"algorithm.name": "trl"},
    {"policy.model": "mlp"},
    {"policy.model": "adapter"},
    {"policy.model": "adapter", "algorithm.name": "trl"},
]


@pytest.fixture
def resolved(tmp_path, monkeypatch):
    """Resolve dotted keys on a model like SmolLM2-135M, of which only the config.json exists."""
    adapter = {"peft_type": "LORA", "r": 2, "lora_alpha": 7, "target_modules": ["k_proj"]}
    adapter["base_model_name_or_path"] = str(tmp_path / "base")
    for file, settings in (("base/config.json", DEEP_LLAMA), ("adapter/adapter_config.json", adapter)):
        (tmp_path / file).parent.mkdir()
        (tmp_path / file).write_text(json.dumps(settings))
    monkeypatch.chdir(tmp_path)

    def resolve(keys):
        keys = {"env.name": f"{TOYS}:Echo", "policy.model": "base"} | keys
        return load_recipe(merged(*(nested(*pair) for pair in keys.items())))

    return resolve


@pytest.mark.parametrize("start", STARTS, ids=json.dumps)
def test_writing_any_key_with_the_value_that_it_would_have_had_changes_nothing(resolved, start):
    expected = resolved(start)
    values = flatten(expected.model_dump(mode="json"))
    assert len(values) > 100
    assert [key for key, value in values.items() if resolved(start | {key: value}) != expected] == []
    assert resolved(values) == expected


def test_the_schema_has_the_defaults_of_a_recipe_that_sets_nothing(resolved):
    recipe = resolved({})
    assert recipe.algorithm == AlgorithmConfig()
    assert recipe.policy.lora == Lora(targets="q_proj, v_proj, o_proj, down_proj", top_layers=20)
    learning = {"optimizer": "muon", "lr": 2e-3, "warmup": 3, "credit": "turn", "scale": "running", "explore": 0.4}
    assert learning.items() | {("max_grad_norm", None)} <= set(recipe.algorithm.model_dump(exclude={"trl"}).items())
    assert (recipe.policy.lora.rank, recipe.policy.lora.alpha) == (16, 32)


@pytest.mark.parametrize(
    ("keys", "follows"),
    [
        ({"policy.lora.rank": 4}, {"policy.lora.alpha": 8}),
        ({"policy.lora.alpha": 4}, {"policy.lora.rank": 16}),
        ({"policy.lora.targets": "all-linear"}, {"policy.lora.top_layers": None}),
        ({"algorithm.lr": 0.01}, {"algorithm.warmup": 3}),
        ({"policy.lora": None}, {"algorithm.optimizer": "adam", "algorithm.lr": 3e-5}),
        ({"algorithm.scale": "batch"}, {"algorithm.max_grad_norm": 1, "algorithm.explore": 0.05}),
        ({"algorithm.name": "ppo"}, {"algorithm.gae_lambda": 1, "algorithm.scale": "running"}),
        ({"algorithm.name": "trl"}, {"policy.lora.alpha": 16, "algorithm.lr": 1e-4, "policy.history": "full"}),
        ({"policy.model": "adapter", "algorithm.name": "trl"}, {"policy.lora.rank": 2, "policy.lora.alpha": 7}),
    ],
)
def test_a_default_follows_from_the_values_of_other_keys(resolved, keys, follows):
    values = flatten(resolved(keys).model_dump())
    assert {key: values[key] for key in follows} == follows


def test_code_has_a_lower_rate(resolved, tmp_path):
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "Write f.", "tests": "assert f()"}))
    options = {"data": "tasks.jsonl", "eval_data": "tasks.jsonl"}
    assert resolved({"env.name": "code", "env.options": options}).algorithm.lr == 7e-4


def test_fitting_a_resolved_recipe_again_keeps_what_the_model_decided(resolved, tmp_path):
    (tmp_path / "base" / "config.json").write_text(json.dumps(DEEP_LLAMA | {"hidden_size": 1152}))
    recipe = resolved({})
    assert backend_for(recipe).fit(recipe).algorithm.lr == recipe.algorithm.lr == 5e-4


class LaterEnv(EnvConfig):
    opponent: str = "self"


class LaterSection(Section):
    weight: float = 0


class LaterRecipe(Recipe):
    env: LaterEnv
    later: LaterSection = LaterSection()


@pytest.mark.parametrize("bridge", [{"algorithm": {"name": "trl"}}, {"policy": {"model": "mlp"}}], ids=["trl", "mlp"])
@pytest.mark.parametrize(("key", "default", "other"), [("env.opponent", "self", "past"), ("later.weight", 0, 1)])
def test_a_bridge_refuses_a_key_that_is_added_later(bridge, key, default, other):
    def fit(value):
        recipe = LaterRecipe(**merged({"env": {"name": "any"}}, bridge, nested(key, value)))
        return backend_for(recipe).fit(recipe)

    assert flatten(fit(default).model_dump())[key] == default
    with pytest.raises(UsageError, match=f"^{key} .*leave it out"):
        fit(other)
