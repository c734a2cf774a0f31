# The language model, under more and more of a bonus that can be had without answering.
recipe: planted-hack
set: {cluster.env_workers: 0, eval.episodes: 100}
space:
  reward.weights.politeness: {grid: [0.05, 0.5, 1.5, 3]}
seeds: [0, 1]
