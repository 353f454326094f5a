env: code/fb318a10/parts.py:Assorted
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
  name: ppo
  lr: 0.00025
  gamma: 0.99
  grad_clip: 0.5
  guards: true
  reward_scale: 1.0
  optimizer: adam
  weight_decay: 0.0
  adam_betas: [0.9, 0.999]
  adam_epsilon: 1.0e-05
  extra_loss: null
  epochs: 2
  minibatch_size: 16
  clip: 0.1
  gae_lambda: 0.95
  entropy_coef: 0.01
  value_coef: 0.5
  target_kl: 0.1
  kl_penalty: 0.0
  normalize_advantages: true
  normalize_returns: true
  reward_clip: null
  bootstrap_terminations: false
model:
  hidden: [4]
  activation: relu
  layer_norm: false
  conv: [[2, 3, 2]]
  encoder: null
  custom: null
  initial_values: {}
  actor_keys: null
  std: free
  initial_log_std: 0.0
  log_std_bounds: [-10.0, 2.0]
  shared: true
  memory: null
  distribution: null
observations:
  treatments:
    -
      key: clock
      components: null
      clip: null
      clip_keeping_ratios: null
      log: 1.0
  normalize: false
  frame_stack: 1
actions:
  scale: linear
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
