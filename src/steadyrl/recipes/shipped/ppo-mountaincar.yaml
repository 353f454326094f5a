# Every step costs 1 until the flag. The bonus and the learning rate fall to 0, to settle the last weights.
env: MountainCar-v0
collect_steps: 1024
stop: {steps: 307_200}
algorithm:
  name: ppo
  curiosity: [[180_000, 1], [260_000, 0]]
  lr: [[200_000, 1e-3], [307_200, 0]]
  entropy_coef: [[180_000, 0.02], [260_000, 0]]
  epochs: 10
  minibatch_size: 128
numerics: {threads: 1}
