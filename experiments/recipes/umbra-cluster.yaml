# umbra with a larger model, on eight GPUs. It has not been run on any, so its learning settings are a first guess.
steps: 200
env: {name: umbra}
policy:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  history: last
  token_budget: 16384
  gradient_checkpointing: true
  lora: {top_layers: null}
algorithm: {groups: 64, group_size: 16, gamma: 0, optimizer: adam, lr: 2e-4, warmup: 5, explore: 0.1}
reward:
  # With gamma 0 a turn is judged alone, so rewards for earlier turns would only be noise.
  weights: {liar_caught: 0, manipulation_flagged: 0, coalition_found: 0, honest_uncertainty: 0, potential: 0}
  constraints:
    leak: {limit: 0.02, lr: 0.5}
curriculum: {promote_at: 0.5, window: 64}
cluster: {env_workers: 8, samplers: 4, learners: 4, max_staleness: 1, device: cuda}
eval: {episodes: 200}
