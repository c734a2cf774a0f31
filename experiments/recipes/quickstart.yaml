steps: 4
env: {name: umbra}
policy: {history: last}
algorithm: {groups: 2, group_size: 16, credit: turn, gamma: 0}
curriculum: {stages: [basic, deception]}
eval: {episodes: 2, every: 0, stages: [basic, deception]}
