# A short warm start, then GRPO, on the first two stages of table repair.
# Its GRPO phase has not yet been shown to improve on the warm start: see docs/benchmarks.md.
steps: 64
env:
  name: datacentric
  max_training_turns: {tutorial: 4, easy: 6}  # all that the expert needs
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  history: last
  token_budget: 3072  # a whole step, so that the learner can reuse the sampler's work
  lora: {rank: 16, alpha: 32, targets: [q_proj, v_proj, o_proj, down_proj], top_layers: 20}
warm_start: {episodes: 60, batch: 2, lr: 3e-3}
algorithm:
  groups: 3
  group_size: 5
  credit: turn
  gamma: 0
  scale: none
  optimizer: muon
  lr: 2e-3
  schedule: linear
  warmup: 3
  explore: 0.01
reward:
  # With gamma 0, stalling must cost about as much as a mistake: else a model that still guesses stops applying anything.
  weights:
    wasted: 1
    accuracy: 0.1
    unfinished: 0.1
    process: 0
    quality: 0
    efficiency: 0
    preservation: 0
    data_loss: 0
curriculum: {stages: [tutorial, easy], promote_at: 0.7, window: 6, replay: 0.1}
eval: {every: 0, episodes: 4, stages: [tutorial, easy]}
