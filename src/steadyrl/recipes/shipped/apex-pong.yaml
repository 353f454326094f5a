# Ape-X for two CPU cores: one collects while the other learns. Nothing here is particular to Pong but the scores
# that start the evaluations and stop the run: the frame is whole, and the actions are the game's own.
env: PongNoFrameskip-v4
env_config: {frame_size: 42}
num_envs: 16
collect_steps: 128
policy_lag: 1
report_every: 10_000
episode_window: 3
stop: {steps: 400_000, evaluation.return_mean: 19}
evaluation: {every: 20_000, episodes: 20, from_return: 16}  # 20 games cost as much as 20,000 steps of training
checkpoint: {every: 100_000, keep: 1}

algorithm:
  name: apex
  lr: [[100_000, 5e-4], [400_000, 1e-4]]
  gamma: 0.985
  grad_clip: null
  batch_size: 64
  updates_per_step: 0.1
  learning_starts: 5000
  n_step: 5
  tau: 0.01
  target_sync_every: 0
  reward_clip: 1
  epsilon: [[30_000, 0.4], [120_000, 0.1]]  # random moves late on hold the score two or three points down
  epsilon_spread: 4
  average_over: 500  # the average plays about three points better than the latest weights
  replay: {capacity: 50_000, prioritized: true, importance_exponent: 0.4}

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
