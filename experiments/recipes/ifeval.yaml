# Following instructions that a program can check. It needs the extra `ifeval`.
# Training and `@best` see only generated prompts. IFEval's own are the `test` split.
steps: 120
env:
  name: prompts
  options:
    data: {function: "experiments.ifeval.prompts:rows", split: train}
    eval_data: {function: "experiments.ifeval.prompts:rows", split: eval}
    test_data: {path: google/IFEval}
    rewards: ["experiments.ifeval.graders:follows"]
    judge: experiments.ifeval.graders:strict
policy: {max_new_tokens: 72}  # The generated prompts ask for short replies. Give IFEval's own 512.
algorithm:
  kl: 0.03  # No check tells language from word salad, so the untrained model has to.
  schedule: cosine
eval: {every: 60}
