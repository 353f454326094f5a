# Find a key behind one door, unlock another, drop the key and fetch a ball. Only that pays. Needs the minigrid extra.
env: minigrid:MiniGrid-KeyCorridorS3R2-v0
wrappers: [minigrid.wrappers:ImgObsWrapper]
num_envs: 16
collect_steps: 1024
stop: {steps: 409_600}
algorithm:
  name: ppo
  curiosity: [[180_000, 1], [240_000, 0]]
  lr: [[300_000, 1e-3], [409_600, 0]]
  entropy_coef: [[200_000, 0.005], [300_000, 0]]
  epochs: 4
  minibatch_size: 256
  gae_lambda: 0.95
  advantage_floor: 0
model: {hidden: [128, 64], activation: tanh, shared: false}
numerics: {threads: 1}
