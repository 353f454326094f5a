# Wider networks and a narrower first deviation than the defaults. Needs the mujoco extra.
env: HalfCheetah-v5
num_envs: 16
collect_steps: 2048
report_every: 20_000
stop: {steps: 614_400}
algorithm:
  name: ppo
  lr: [[0, 7e-4], [614_400, 0]]
  gamma: 0.98
  gae_lambda: 0.92
  epochs: 10
  minibatch_size: 256
model:
  hidden: [128, 128]
  activation: relu
  initial_log_std: -1.5
numerics: {threads: 1}
