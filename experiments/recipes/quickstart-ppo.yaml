# The quickstart's task, learned with PPO.
steps: 80
env: {name: umbra}
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  history: last
algorithm:
  name: ppo
  groups: 1
  group_size: 48
  gamma: 0
  scale: batch
  optimizer: muon
  lr: 5e-3
  value_lr: 0.02
  schedule: linear
  explore: 0.12
reward:
  # With gamma 0 a turn is judged alone, so rewards for earlier turns would only be noise.
  weights: {liar_caught: 0, manipulation_flagged: 0, coalition_found: 0, honest_uncertainty: 0, potential: 0}
curriculum: {stages: [basic, deception], promote_at: 0.12, window: 4, replay: 0.1}
eval: {every: 0, episodes: 6, stages: [basic, deception]}
