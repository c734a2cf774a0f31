# A short warm start, then GRPO, on the first two stages of table repair.
steps: 170
env: {name: datacentric, max_training_turns: 6}  # all that the expert needs
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  history: last
  lora: {rank: 16, alpha: 32, targets: [q_proj, v_proj, o_proj, down_proj], top_layers: 20}
warm_start: {episodes: 60, batch: 2}
algorithm:
  groups: 1
  group_size: 6
  credit: turn
  gamma: 0
  scale: success
  optimizer: muon
  lr: 3e-3
  schedule: linear
  warmup: 3
  explore: 0.02
reward:
  # With gamma 0, stalling must cost about as much as a mistake: else a model that still guesses stops applying anything.
  weights:
    wasted: 1
    accuracy: 0.25
    unfinished: 0.5
    process: 0.02
    quality: 0.1
    efficiency: 0.1
    preservation: 0.1
    data_loss: 0.1
curriculum: {stages: [tutorial, easy], promote_at: 0.7, window: 5, replay: 0.1}
eval: {every: 0, episodes: 4, stages: [tutorial, easy]}
