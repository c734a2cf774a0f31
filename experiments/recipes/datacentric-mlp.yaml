# The first two stages of table repair with a small network on its features, through RLlib.
steps: 70
env:
  name: datacentric
  end_training_on: [wasted]  # so all wrong commands tie, and an early `submit` does not teach it never to submit
policy: {model: mlp, hidden: [128, 128]}
algorithm: {groups: 12, group_size: 16, gamma: 0, lr: 3e-3, schedule: linear, entropy: 0.2, minibatch: 128}
reward:
  weights: {wasted: 1, accuracy: 0.1, unfinished: 0, process: 0, quality: 0, efficiency: 0, preservation: 0, data_loss: 0}
curriculum: {stages: [tutorial, easy], promote_at: 0.3, window: 12, replay: 0.2}
eval: {every: 0, episodes: 100, stages: [tutorial, easy]}
