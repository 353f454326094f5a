env: code/fb318a10/parts.py:Dot
max_episode_steps: null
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
  name: dqn
  lr: 0.0003
  gamma: 0.99
  grad_clip: 10.0
  guards: true
  reward_scale: 1.0
  optimizer: adam
  weight_decay: 0.0
  adam_betas: [0.9, 0.999]
  adam_epsilon: 1.0e-05
  extra_loss: null
  batch_size: 8
  updates_per_step: 0.125
  learning_starts: 32
  n_step: 5
  tau: 1.0
  target_sync_every: 4000
  reward_clip: 1.0
  bootstrap_terminations: false
  replay:
    capacity: 128
    prioritized: true
    priority_exponent: 0.6
    priority_floor: 1.0e-06
    importance_exponent: [[0, 0.4], [1000000, 1.0]]
    save: true
  epsilon: [[10000, 1.0], [100000, 0.01]]
  double: true
  dueling: true
  loss: huber
  distributional: false
  noisy: false
  average_over: null
model:
  hidden: [4]
  activation: relu
  layer_norm: true
  conv: [[2, 3, 2]]
  encoder: null
  custom: null
  initial_values: {}
  actor_keys: null
  head_hidden: []
observations:
  treatments: []
  normalize: true
  normalized_limit: 10.0
  normalize_until: 10000
  frame_stack: 2
numerics:
  compile: false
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
