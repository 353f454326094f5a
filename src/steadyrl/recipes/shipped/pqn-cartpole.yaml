# PQN's defaults, with a rate that falls to 0, so that the last weights are settled ones.
env: CartPole-v1
stop: {steps: 153_600}
algorithm:
  name: pqn
  lr: [[0, 1e-3], [153_600, 0]]
numerics: {threads: 1}
