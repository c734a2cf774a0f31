"""Recipes as a JSON Schema, for editors. `recipe.schema.json` is this module's output."""

import ast
import inspect
from itertools import pairwise
from typing import Any

from envs.catalog import BUNDLED
from orchestrator.config import schema

_TEXT = {"type": "string"}
# What the recipe's validators take besides a key's own type.
_SHORT_FORMS: dict[str, dict[str, str]] = {
    **dict.fromkeys(("stages", "targets", "stop_on", "end_training_on", "stop", "args", "urls"), _TEXT),
    "clip": {"type": "number"},
    "pass_at": {"type": "integer"},
}
_EXAMPLES = {("EnvConfig", "name"): list(BUNDLED)} | {("AlgorithmConfig", k): list(v) for k, v in schema.NAMED.items()}


def recipe_schema() -> dict[str, Any]:
    """Without defaults, many of which depend on the model."""
    whole, notes = schema.Recipe.model_json_schema(), _notes()
    for name, section in (*whole["$defs"].items(), ("Recipe", whole)):
        for key, given in section.get("properties", {}).items():
            rule = {word: value for word, value in given.items() if word not in ("title", "default")}
            rule = {"anyOf": [rule, _SHORT_FORMS[key]]} if key in _SHORT_FORMS else rule
            extras = {"description": notes.get((name, key)), "examples": _EXAMPLES.get((name, key))}
            section["properties"][key] = _with_exponents(rule) | {word: one for word, one in extras.items() if one}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **whole}


def _with_exponents(rule: Any) -> Any:
    """Readers of YAML 1.1 take 1e-4 for text."""
    if isinstance(rule, list):
        return list(map(_with_exponents, rule))
    if not isinstance(rule, dict):
        return rule
    if rule.get("type") == "number":
        return rule | {"type": ["number", "string"], "pattern": r"^[-+]?[0-9.]+[eE][-+]?[0-9]+$"}
    return {word: _with_exponents(value) for word, value in rule.items()}


def _notes() -> dict[tuple[str, str], str]:
    """By section and key. pydantic could read them too, but would do so at every start."""
    sections = (node for node in ast.parse(inspect.getsource(schema)).body if isinstance(node, ast.ClassDef))
    return {
        (section.name, ast.unparse(key.target)): ast.literal_eval(note.value)
        for section in sections
        for key, note in pairwise(section.body)
        if isinstance(key, ast.AnnAssign) and isinstance(note, ast.Expr)
    }
