# yaml-language-server: $schema=recipe.schema.json
steps: 20
env: {name: "my_env.py:Tickets"}
