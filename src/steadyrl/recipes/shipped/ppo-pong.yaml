# PPO for two CPU cores: one collects while the other learns. Nothing here is particular to Pong but the scores
# that start the evaluations and stop the run: the frame is whole, and the actions are the game's own.
env: PongNoFrameskip-v4
env_config: {frame_size: 42}
num_envs: 16
collect_steps: 1024
policy_lag: 1
report_every: 10_000
episode_window: 10
stop: {steps: 1_999_872, evaluation.return_mean: 18}
evaluation: {every: 50_000, episodes: 20, from_return: 13}  # 20 games cost as much as 20,000 steps of training
checkpoint: {every: 100_000, keep: 1}

algorithm:
  name: ppo
  lr: [[0, 8e-4], [600_000, 1.5e-4]]
  gamma: 0.985
  gae_lambda: 0.9
  epochs: 4
  minibatch_size: 128
  clip: 0.2
  entropy_coef: 0.01
  reward_clip: 1

# A tenth of the Nature network's arithmetic.
model:
  conv: [[16, 6, 3], [32, 3, 2], [32, 3, 1]]
  hidden: [256]
  activation: relu
  layer_norm: true

# Each pixel's mean over the first steps is taken off, which leaves only what moves.
observations: {frame_stack: 4, normalize: true, normalize_until: 5000}

numerics: {precision: auto, threads: 1, device: cpu}
resources: {workers: 1}
