# A short horizon and lasting exploration: a narrow policy forgets the swing that lifts the pendulum from below.
env: Pendulum-v1
num_envs: 16
collect_steps: 4096
stop: {steps: 98_304}
algorithm:
  name: ppo
  lr: [[0, 3e-3], [98_304, 0]]
  gamma: 0.95
  gae_lambda: 0.8
  minibatch_size: 128
  entropy_coef: 0.01
model: {initial_log_std: 0}
observations: {normalize: false}
numerics: {threads: 1}
