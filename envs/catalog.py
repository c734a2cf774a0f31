"""The environments that a recipe can name with one word."""

BUNDLED = {"umbra": "envs.umbra:Umbra"}
