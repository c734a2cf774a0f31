recipe: lights.yaml
space:
  algorithm.lr: {loguniform: [0.0001, 0.1]}
samples: 2
parallel: 1
