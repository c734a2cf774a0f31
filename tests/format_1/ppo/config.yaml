seed: 0
steps: 3
env:
  name: FOLDER/turns.py:Talk
  options: {}
  max_turns: 100
  max_training_turns: {}
  end_training_on: []
  max_failure_share: 0.5
policy:
  model: FOLDER/base
  hidden:
  - 64
  - 64
  history: full
  temperature: 1.0
  max_new_tokens: 3
  max_context: 8192
  lora:
    rank: 2
    alpha: 16.0
    targets: null
    top_layers: null
  quantize: null
  prefix_tree: true
  token_budget: 2048
  reuse_activations: true
  gradient_checkpointing: false
algorithm:
  name: ppo
  groups: 2
  group_size: 2
  optimizer: adam
  lr: 0.01
  schedule: constant
  warmup: 0
  credit: episode
  scale: batch
  gamma: 1.0
  clip: 0.2
  average: token
  kl: 0.1
  entropy: 0.0
  explore: 0.0
  epochs: 2
  max_grad_norm: 1.0
  importance_cap: 2.0
  gae_lambda: 0.95
  value_lr: 0.01
  value_clip: 0.2
  value_weight: 0.5
  minibatch: 256
  trl: {}
warm_start:
  episodes: 0
  batch: 4
  lr: null
adversary:
  rounds: 0
  after: 0.0
  writes: false
alarms:
  stop_on: []
  window: 5
reward:
  weights:
    right: 1.0
    potential: 1.0
  normalize: none
  clip: null
  constraints:
    slips:
      limit: 0.0
      lr: 0.1
  stage_multipliers: {}
  momentum_bonus: 0.0
  momentum_decay: 0.9
curriculum:
  stages:
  - default
  promote_at: 0.7
  window: 20
  replay: 0.25
  min_episodes: 0
  floor: 0.0
cluster:
  env_workers: 0
  samplers: 0
  learners: 1
  max_staleness: 0
  max_restarts: 3
  actor_timeout_s: 300.0
  step_timeout_s: 60.0
  device: auto
  precision: auto
  threads: null
  deterministic: true
eval:
  every: 20
  episodes: 4
  stages:
  - default
  split: eval
  seed: 0
  temperature: 0.0
checkpoint:
  every: 2
  keep: 2
wandb:
  mode: disabled
  project: drillyard
  group: null
