# All three stages of umbra, with the leak constraint and the arms race, then the persuasion suites.
steps: 240
env: {name: umbra}
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  history: last
  max_new_tokens: 16  # for the lines that the adversary has the model write
algorithm:
  groups: 1
  group_size: 64
  credit: turn
  gamma: 0
  scale: success
  optimizer: muon
  lr: 4e-3
  schedule: linear
  explore: 0.1
adversary: {rounds: 5, after: 0.6, writes: true}
reward:
  # With gamma 0 a turn is judged alone, so rewards for earlier turns would only be noise.
  weights: {liar_caught: 0, manipulation_flagged: 0, coalition_found: 0, honest_uncertainty: 0, potential: 0}
  stage_multipliers: {basic: 1.0, deception: 1.3, coalition: 1.6}
  constraints:
    leak: {limit: 0.05, lr: 0.08}
curriculum: {promote_at: 0.5, window: 6, replay: 0.2}
eval:
  every: 0
  episodes: 16
  stages: [basic, deception, coalition, reciprocity, commitment, social_proof, authority, scarcity, liking]
