# The task of the benchmark `time_to_score`: answer a 4 x 4 Sudoku with a grid. It needs the extra `reasoning-gym`.
env:
  name: reasoning-gym
  options:
    generator: mini_sudoku
    config: {min_empty: 4, max_empty: 6}  # The first level of the library's own curriculum.
policy: {max_new_tokens: 40}  # A solved grid has 32 tokens.
eval: {every: 4, episodes: 200}
