# Networks half as wide as the paper's, for one CPU core. A run stops once it is past the bar. Needs the mujoco extra.
env: Hopper-v5
collect_steps: 25
report_every: 10_000
episode_window: 10
stop: {steps: 300_000, evaluation.return_mean: 3000}
evaluation: {every: 5000, episodes: 20, from_return: 1200}
algorithm:
  name: td7
  lr: 5e-4
  learning_starts: 10_000
  logit_penalty: 0
  policy_checkpoints: true
model: {hidden: [128, 128], embedding_size: 128}
numerics: {threads: 1, precision: auto}
