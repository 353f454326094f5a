# The paper's networks with half of its updates, for one CPU core. A run stops once it is past the bar.
# Needs the mujoco extra.
env: HalfCheetah-v5
collect_steps: 50
report_every: 10_000
episode_window: 10
stop: {steps: 300_000, evaluation.return_mean: 13_200}
evaluation: {every: 5000, episodes: 10, from_return: 11_000}
algorithm:
  name: td7
  lr: 5e-4
  actor_lr: 3e-4
  logit_penalty: 0.01  # with neither this nor the lower actor_lr, the tanh saturates for good
  learning_starts: 10_000
  updates_per_step: 0.5
  target_delay: 126
  policy_checkpoints: true
numerics: {threads: 1, precision: auto}
