"""The environments that a recipe can name with one word."""

BUNDLED = {"prompts": "envs.prompts:Prompts", "umbra": "envs.umbra:Umbra"}
