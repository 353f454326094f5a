# One policy learns five-in-a-row against itself and its past selves. The random player only scores it.
env: steadyrl.tasks:FiveInARow
env_config: {size: 7}
self_play: {pool: 10, every: 10_000}
num_envs: 32
collect_steps: 2048
report_every: 20_000
episode_window: 200
stop: {steps: 204_800}
evaluation: {opponent: random}

algorithm:
  name: ppo
  lr: 2e-3
  epochs: 4
  minibatch_size: 256
  gamma: 0.9
  gae_lambda: 0.8
  entropy_coef: 0.03

model: {hidden: [128, 128], activation: relu}
observations: {normalize: false}
numerics: {threads: 1}
