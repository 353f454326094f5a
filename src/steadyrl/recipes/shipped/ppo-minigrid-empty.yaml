# Only the far corner pays. Episodes are cut from 1,024 steps to 200, in which random moves all but never get there.
# Needs the minigrid extra.
env: minigrid:MiniGrid-Empty-16x16-v0
env_config: {max_steps: 200}
wrappers: [minigrid.wrappers:ImgObsWrapper]
collect_steps: 512
stop: {steps: 51_200}
algorithm:
  name: ppo
  curiosity: [[20_000, 1], [35_000, 0]]
  lr: [[40_000, 1e-3], [51_200, 0]]
  entropy_coef: 0.01
  epochs: 4
  minibatch_size: 128
  gae_lambda: 0.95
model: {hidden: [64, 64], activation: tanh, shared: false}
numerics: {threads: 1}
