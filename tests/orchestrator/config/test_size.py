from functools import reduce

import numpy as np
import pytest

from orchestrator.api import _as_texts
from orchestrator.config.reading import read_recipe
from orchestrator.core.errors import UsageError
from orchestrator.sweep.plan import load_sweep

DEEP, LARGE = "nested at most 64 deep", "at most 500,000 values and 10,000,000 characters"


def chain(first, form, links):
    return (
        "{a0: &a0 "
        + first
        + "".join(f", a{n + 1}: &a{n + 1} " + form.replace("*", f"*a{n}") for n in range(links))
        + "}"
    )


TEXTS = {
    "lists": ("[" * 70 + "]" * 70, DEEP),
    "past-the-stack": ("{a: " * 5000 + "1" + "}" * 5000, DEEP),
    "aliases-in-depth": (chain("[]", "[*]", 70), DEEP),
    "itself": ("&a [*a]", DEEP),
    "itself-twice": ("&a [*a, *a]", LARGE),
    "aliases": (chain("[x]", "[*, *, *, *, *, *, *, *, *]", 20), LARGE),
    "merges": (chain("{x: 1}", "{<<: [*, *, *, *, *, *]}", 20), LARGE),
    "long-text": (chain("x" * 10_000, "[*, *, *, *, *, *, *, *, *]", 4), LARGE),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("way", ["recipe", "override", "sweep"])
def test_yaml_past_a_limit_is_refused_by_name(tmp_path, name, way):
    text, limit = TEXTS[name]
    (file := tmp_path / "given.yaml").write_text(f"env: {{name: x, options: {{x: {text}}}}}")
    ways = {
        "recipe": lambda: read_recipe(file),
        "override": lambda: read_recipe("quickstart", [f"env.options.x={text}"]),
        "sweep": lambda: load_sweep(file),
    }
    with pytest.raises(UsageError, match=rf"(given\.yaml|env\.options\.x): .*{limit}"):
        ways[way]()


def test_a_key_of_too_many_parts_is_refused():
    with pytest.raises(UsageError, match=DEEP):
        read_recipe("quickstart", ["env.options" + ".a" * 5000 + "=1"])


def test_values_from_python_have_the_same_limits():
    circle = {}
    circle["a"] = circle
    deep, wide = reduce(lambda one, _: [one], range(5000), 1), reduce(lambda one, _: [one] * 9, range(20), 1)
    for value, limit in ((circle, DEEP), (deep, DEEP), (wide, LARGE), (np.zeros(600_000), LARGE)):
        with pytest.raises(UsageError, match=limit):
            read_recipe({"env": {"name": "x", "options": {"x": value}}})
        with pytest.raises(UsageError, match=limit):
            _as_texts({"env.options.x": value})


def test_aliases_merges_and_deep_options_within_the_limits_are_read(tmp_path):
    options = "{b: &b {k: 0, j: 0}, x: {y: &a {<<: *b, k: 1}}, z: {<<: *a}, deep: " + "[" * 60 + "]" * 60 + "}"
    (file := tmp_path / "recipe.yaml").write_text(f"env: {{name: x, options: {options}}}")
    read = read_recipe(file).model_dump(mode="json")["env"]["options"]
    assert (read["z"], str(read["deep"])) == ({"k": 1, "j": 0}, "[" * 60 + "]" * 60)
