# Seeds differ widely in when they start to hop, so a run stops once it does. Needs the mujoco extra.
env: Hopper-v5
num_envs: 16
collect_steps: 2048
report_every: 20_000
stop: {steps: 999_424, evaluation.return_mean: 2400}
evaluation: {every: 50_000, episodes: 20, from_return: 1500}
algorithm:
  name: ppo
  lr: [[0, 6e-4], [999_424, 0]]
  gamma: 0.995  # at 0.99 some seeds leap and fall for good; at 0.997 one learned only to stand
  gae_lambda: 0.97
  minibatch_size: 256
model: {initial_log_std: -0.3}
numerics: {threads: 1}
