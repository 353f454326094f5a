env: Pendulum-v1
max_episode_steps: 200
seed: 0
num_envs: 2
collect_steps: 32
policy_lag: 0
report_every: 32
episode_window: 20
stop:
  steps: 96
checkpoint:
  every: 100000
  keep: 1
evaluation:
  every: null
  from_return: null
  episodes: 10
  env_config: {}
  sample: false
  seed: 0
  max_episode_steps: 100000
  opponent: null
  policy: null
  best_by: return_mean
  best_mode: max
  video: false
  video_episodes: 1
  video_steps: 5000
doctor:
  enabled: true
  ignore: []
  checks: []
self_play: null
central_critic: false
initial_weights: null
algorithm:
  name: sac
  lr: 0.001
  gamma: 0.99
  grad_clip: null
  guards: true
  reward_scale: 1.0
  optimizer: adam
  weight_decay: 0.0
  adam_betas: [0.9, 0.999]
  adam_epsilon: 1.0e-08
  extra_loss: null
  batch_size: 8
  updates_per_step: 0.125
  learning_starts: 32
  n_step: 1
  tau: 0.005
  target_sync_every: 0
  reward_clip: null
  bootstrap_terminations: false
  replay:
    capacity: 128
    prioritized: false
    save: true
  epsilon: 0.0
  actor_lr: null
  critic_lr: null
  alpha_lr: null
  alpha: null
  initial_alpha: 1.0
  target_entropy: null
  twin_critics: true
  logit_penalty: 0.0
model:
  hidden: [4]
  activation: relu
  layer_norm: false
  encoder: null
  custom: null
  initial_values: {}
  actor_keys: null
  critic_keys: null
  std: state
  initial_log_std: 0.0
  log_std_bounds: [-10.0, 2.0]
  critic_hidden: null
  critic_activation: null
observations:
  treatments: []
  normalize: false
  frame_stack: 1
actions:
  scale: linear
numerics:
  compile: true
  precision: fp32
  threads: 1
  device: cpu
resources:
  workers: 0
  backend: process
  step_timeout: null
  start_timeout: 600.0
  max_faults: 10
  time_limit_minutes: null
  address: null
  cpus: 1.0
  gpus: 0.0
  custom: {}
  placement_timeout: 120.0
