# A short horizon and wide exploration: a narrow policy never finds the swing that lifts the pendulum from below.
env: Pendulum-v1
num_envs: 16
collect_steps: 2048
stop: {steps: 98_304}
algorithm:
  name: ppo
  lr: [[0, 2e-3], [98_304, 0]]
  gamma: 0.95
  gae_lambda: 0.9
model: {initial_log_std: 0}
numerics: {threads: 1}
