"""The environments that a recipe can name with one word."""

BUNDLED = {
    "datacentric": "envs.datacentric:Datacentric",
    "openenv": "envs.adapters.openenv:OpenEnv",
    "prompts": "envs.prompts:Prompts",
    "reasoning-gym": "envs.adapters.reasoning_gym:ReasoningGym",
    "umbra": "envs.umbra:Umbra",
}
