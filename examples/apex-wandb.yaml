# Ape-X on Pong, with its curves, findings and videos in Weights & Biases.
#   pip install 'steadyrl[atari,wandb,video,report]' && wandb login
#   steadyrl train examples/apex-wandb.yaml --out runs/pong
#   steadyrl report runs/pong
# With no account or network, add loggers.wandb.mode=offline, and later: wandb sync runs/pong/wandb/offline-run-*
env: PongNoFrameskip-v4
env_config: {frame_size: 42}
num_envs: 16
collect_steps: 64
policy_lag: 1
report_every: 10_000
stop: {steps: 600_000, evaluation.return_mean: 19}
evaluation: {every: 50_000, episodes: 20, video: true}
loggers:
  wandb: {project: pong, tags: [atari]}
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
