# An agent that was written for the OpenAI API learns to query a database. Larger models can take the later stages too.
steps: 40
env: {name: sql-agent}
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_new_tokens: 32
warm_start: {episodes: 64, batch: 2, lr: 6e-3}
algorithm: {groups: 4, group_size: 8, credit: episode, scale: success, lr: 2e-3, schedule: linear}
curriculum: {stages: [one_table]}
eval: {every: 0, episodes: 200, stages: [one_table]}
