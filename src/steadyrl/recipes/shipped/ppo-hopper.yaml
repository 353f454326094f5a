# A longer horizon than the default, so that a fall is seen coming. Needs the mujoco extra.
env: Hopper-v5
num_envs: 8
collect_steps: 2048
report_every: 20_000
stop: {steps: 409_600}
algorithm:
  name: ppo
  lr: [[0, 6e-4], [409_600, 0]]
  gamma: 0.995
  minibatch_size: 256
model: {initial_log_std: -0.7}
numerics: {threads: 1}
