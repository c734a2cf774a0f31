# yaml-language-server: $schema=recipe.schema.json
steps: 20
env:
  name: prompts
  options:
    data: questions.jsonl
    rewards: [my_rewards.py:names_the_city]
    judge: my_rewards.py:is_right  # optional: it gives the score. To catch hacks, use one that no reward calls.
    instructions: Answer in one word.
policy: {max_new_tokens: 10}
