# One config for Atari with sticky actions: only env is particular to the game. The game's settings and the last epsilon
# are those of Dopamine's baselines: no random no-ops, no help with firing, and no end of an episode at a lost life.
env: ALE/Breakout-v5
env_config: {frame_size: 42, noop_max: 0, fire_to_start: false}
num_envs: 16
collect_steps: 80
policy_lag: 1
report_every: 10_000
episode_window: 20
stop: {steps: 1_000_000}
checkpoint: {keep: 1}

algorithm:
  name: iqn
  quantiles: 8
  munchausen: 0.9
  double: false
  lr: [[600_000, 5e-4], [1_000_000, 5e-5]]
  adam_epsilon: 4e-5
  gamma: 0.99
  grad_clip: null
  batch_size: 64
  updates_per_step: 0.1875
  learning_starts: 10_000
  n_step: 3
  tau: 0.005
  target_sync_every: 0
  reward_clip: 1
  random_shift: 2
  epsilon: [[10_000, 1], [50_000, 0.1], [250_000, 0.01]]
  replay: {capacity: 300_000}

model:
  conv: [[32, 4, 2], [32, 3, 2], [32, 3, 2]]
  hidden: [256]
  activation: relu
  layer_norm: false

observations: {frame_stack: 4, normalize: true, normalize_until: 10_000}
numerics: {precision: auto, threads: 1, device: cpu}
