# A short warm start, then GRPO, on the first two stages of table repair.
steps: 120
env: {name: datacentric}
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  history: last
  token_budget: 3072  # a whole group, so that the learner can reuse the sampler's work
  lora: {rank: 16, alpha: 32, targets: [q_proj, v_proj, o_proj, down_proj], top_layers: 20}
warm_start: {episodes: 48, batch: 2}
algorithm:
  groups: 1
  group_size: 8
  credit: turn
  gamma: 0
  optimizer: muon
  lr: 3e-3
  schedule: linear
  warmup: 2
  explore: 0.01
curriculum: {stages: [tutorial, easy], promote_at: 0.3, window: 4, replay: 0.2}
eval: {every: 0, episodes: 4, stages: [tutorial, easy]}
