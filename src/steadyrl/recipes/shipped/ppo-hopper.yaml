# Seeds differ widely in when they start to hop, so a run stops once it does. Needs the mujoco extra.
env: Hopper-v5
num_envs: 16
collect_steps: 2048
report_every: 20_000
stop: {steps: 999_424, evaluation.return_mean: 2600}
evaluation: {every: 50_000, episodes: 8, from_return: 1200}
algorithm:
  name: ppo
  lr: [[0, 6e-4], [999_424, 0]]
  gamma: 0.99
  minibatch_size: 256
model: {initial_log_std: -0.3}
numerics: {threads: 1}
