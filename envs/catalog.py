"""The environments that a recipe can name with one word."""

BUNDLED = {
    "datacentric": "envs.datacentric:Datacentric",
    "prompts": "envs.prompts:Prompts",
    "umbra": "envs.umbra:Umbra",
}
