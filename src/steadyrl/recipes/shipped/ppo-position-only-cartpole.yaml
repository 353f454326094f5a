# CartPole without its velocities, which a short memory recovers. A long horizon, so that a slow drift is seen coming.
env: popgym:popgym-PositionOnlyCartPoleEasy-v0
stop: {steps: 204_800}
algorithm:
  name: ppo
  lr: [[0, 2e-3], [204_800, 0]]
  gamma: 0.99
  epochs: 6
model: {memory: gru, memory_size: 32, hidden: [32], value_hidden: [64, 64], sequence_length: 8}
numerics: {threads: 1}
