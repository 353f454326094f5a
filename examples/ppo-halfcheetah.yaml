# PPO tuned for HalfCheetah. Needs the mujoco extra.
env: HalfCheetah-v5
num_envs: 8
collect_steps: 2048
stop: {steps: 1_000_000}
algorithm:
  name: ppo
  lr: [[0, 4e-4], [1_000_000, 0]]
  gamma: 0.98
  gae_lambda: 0.92
  epochs: 10
  minibatch_size: 128
model:
  hidden: [128, 128]
  activation: relu
  initial_log_std: -1.5
