# TRL's GRPOTrainer as the learner, on the first stage of the example environment.
steps: 40
env: {name: "parity.py:Parity"}
policy:
  lora: {targets: [q_proj, v_proj, o_proj, down_proj]}
algorithm:
  name: trl
  groups: 8
  group_size: 4
  lr: 3e-4
  schedule: linear
  trl: {loss_type: dapo}
curriculum: {stages: [small]}
eval: {every: 0, episodes: 200, stages: [small]}
