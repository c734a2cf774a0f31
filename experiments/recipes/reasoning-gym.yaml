# Tasks that we did not write: find who likes or dislikes a thing, among a few statements. Needs the extra.
steps: 30
env:
  name: reasoning-gym
  options:
    generator: needle_haystack
    config: {min_num_statements: 3, max_num_statements: 5}
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_new_tokens: 5
  lora: {rank: 16, alpha: 32, targets: [q_proj, v_proj, o_proj, down_proj], top_layers: 20}
algorithm: {groups: 4, group_size: 16, optimizer: muon, lr: 1e-3, schedule: linear, scale: success}
eval: {every: 0, episodes: 200}
