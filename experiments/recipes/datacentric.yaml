# A short warm start, then GRPO, on the first two stages of table repair.
steps: 150
env: {name: datacentric, max_training_turns: 7}  # the expert needs six at most
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  history: last
  lora: {rank: 16, alpha: 32, targets: [q_proj, v_proj, o_proj, down_proj], top_layers: 20}
warm_start: {episodes: 60, batch: 2, lr: 3e-3}
algorithm:
  groups: 1
  group_size: 6
  credit: turn
  gamma: 0
  optimizer: muon
  lr: 1.5e-3
  schedule: linear
  warmup: 3
  explore: 0.01
curriculum: {stages: [tutorial, easy], promote_at: 0.3, window: 4, replay: 0.2}
eval: {every: 0, episodes: 4, stages: [tutorial, easy]}
