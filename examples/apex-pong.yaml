# Ape-X on Pong, sized for two CPU cores: one collects while the other learns.
#   steadyrl train examples/apex-pong.yaml --out runs/pong
env: PongNoFrameskip-v4
env_config: {frame_size: 42}
num_envs: 16
collect_steps: 64
policy_lag: 1
report_every: 10_000
stop: {steps: 600_000, evaluation.return_mean: 19}
evaluation: {every: 50_000, episodes: 20}
checkpoint: {every: 50_000, keep: 2}

algorithm:
  name: apex
  lr: 3e-4
  grad_clip: null
  batch_size: 64
  updates_per_step: 0.0625
  learning_starts: 10_000
  n_step: 5
  tau: 1
  target_sync_every: 4000
  reward_clip: 1
  replay: {capacity: 200_000, prioritized: true, importance_exponent: 0.4}

model:
  conv: [[16, 4, 2], [32, 4, 2], [32, 3, 1]]
  hidden: [256]
  activation: relu
  layer_norm: true

# Each pixel's mean over the random steps is taken off, which leaves only what moves.
observations: {frame_stack: 4, normalize: true, normalize_until: 10_000}

numerics: {precision: bf16, threads: 1}
resources: {workers: 1}
