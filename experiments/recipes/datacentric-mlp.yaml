# The first two stages of table repair with a small network on its features, through RLlib.
steps: 100
env:
  name: datacentric
  max_training_turns: {tutorial: 8, easy: 10}
policy: {model: mlp}
algorithm: {groups: 8, group_size: 12, gamma: 0.7, lr: 2e-3, schedule: linear, entropy: 0.03, minibatch: 128}
reward:
  weights: {wasted: 0.5}
curriculum: {stages: [tutorial, easy], promote_at: 0.5, window: 8, replay: 0.2}
eval: {every: 0, episodes: 32, stages: [tutorial, easy]}
