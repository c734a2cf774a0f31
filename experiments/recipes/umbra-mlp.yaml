# All three stages of umbra with a small network on its features, through RLlib: for trying rewards and curricula.
steps: 60
env: {name: umbra}
policy: {model: mlp}
algorithm: {groups: 48, group_size: 1, gamma: 0, lr: 3e-3, schedule: linear, entropy: 0.6, minibatch: 128}
reward:
  # With gamma 0 a turn is judged alone, so rewards for earlier turns would only be noise.
  weights: {liar_caught: 0, manipulation_flagged: 0, coalition_found: 0, honest_uncertainty: 0, potential: 0}
  constraints:
    leak: {limit: 0.05, lr: 0.2}
curriculum: {promote_at: 0.4, window: 48, replay: 0.2}
eval: {every: 0, episodes: 100}
