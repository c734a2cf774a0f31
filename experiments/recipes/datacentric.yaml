# A short warm start, then GRPO, on the first two stages of table repair.
steps: 100
env:
  name: datacentric
  max_training_turns: {tutorial: 4, easy: 6}  # all that the expert needs
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  history: last
  token_budget: 4096  # a whole step, so that the learner can reuse the sampler's work
  lora: {rank: 16, alpha: 32, targets: [q_proj, v_proj, o_proj, down_proj], top_layers: 20}
warm_start: {episodes: 60, batch: 2, lr: 3e-3}  # teaches the order of commands, not which offer to take
algorithm:
  groups: 4
  group_size: 16  # nearly free where replicas agree, and few turns are left alone in their set
  credit: turn
  gamma: 0.5  # the choice of a repair sees the accuracy that it leads to
  scale: success
  optimizer: muon
  lr: 3e-3
  schedule: linear
  warmup: 3
reward:
  # Stalling must cost about as much as a mistake: else a model that still guesses stops applying anything.
  weights:
    wasted: 1
    accuracy: 2
    unfinished: 2
    process: 0
    quality: 0
    efficiency: 0
    preservation: 0
    data_loss: 0
curriculum: {stages: [tutorial, easy], promote_at: 0.7, window: 8, replay: 0.1}
eval: {every: 0, episodes: 4, stages: [tutorial, easy]}
