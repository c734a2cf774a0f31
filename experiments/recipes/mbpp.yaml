# Short Python functions, judged by their tests, on the official splits of MBPP.
steps: 100
env:
  name: code
  options:
    instructions: Reply with the Python code only, without comments.
    data: {reader: mbpp, split: train}
    eval_data: {reader: mbpp, split: validation}
    test_data: {reader: mbpp, split: test}
policy:
  stop: ["\n```\n"]  # What follows the code is never graded.
  max_new_tokens: 160
eval: {every: 25}
