# Which reward weights and which curriculum teach umbra? With the mlp, each run takes under a minute.
recipe: umbra-mlp
set: {steps: 20, cluster.env_workers: 0, eval.every: 0, eval.episodes: 70}
space:
  reward.weights.false_accusation: {loguniform: [0.1, 10]}
  reward.weights.sycophancy: {loguniform: [0.25, 4]}
  curriculum.stages: {grid: [[basic, deception, coalition], [coalition]]}
samples: 4
seeds: [0, 1]
scheduler: asha
