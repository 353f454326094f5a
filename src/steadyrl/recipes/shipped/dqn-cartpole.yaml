# DQN's defaults, with shorter schedules. The rate falls to 0, so that the last weights are settled ones.
env: CartPole-v1
stop: {steps: 49_920}
algorithm:
  name: dqn
  lr: [[0, 1e-3], [50_000, 0]]
  epsilon: [[0, 1], [10_000, 0.05]]
numerics: {threads: 1}
