steps: 2
env: {name: "turns.py:Lights"}
policy: {model: mlp, hidden: [8]}
algorithm: {groups: 2, group_size: 2}
cluster: {env_workers: 0}
eval: {episodes: 4}
wandb: {mode: disabled}
