# CartPole without its velocities. A long horizon, so that a slow drift off the track is seen coming.
env: popgym:popgym-PositionOnlyCartPoleEasy-v0
stop: {steps: 49_920}
algorithm:
  name: dqn
  lr: [[0, 1e-3], [50_000, 0]]
  gamma: 0.995
  n_step: 10
  batch_size: 128
  reward_scale: 20  # a step pays only 1/200
  epsilon: [[0, 1], [10_000, 0.05]]
model: {memory: gru, memory_size: 32}
numerics: {threads: 1}
