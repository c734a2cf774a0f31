# TRL's GRPOTrainer as the learner, on the first stage of the example environment.
steps: 40
env: {name: "parity.py:Parity"}
policy:
  lora: {targets: [q_proj, v_proj, o_proj, down_proj]}
algorithm:
  name: trl
  groups: 8
  group_size: 4
  lr: 1e-3
  schedule: linear
  warmup: 3
  trl: {loss_type: dapo, adam_beta2: 0.99}
curriculum: {stages: [small]}
eval: {every: 0, episodes: 200, stages: [small]}
