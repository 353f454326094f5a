# APPO's defaults, with a rate that falls to 0, so that the last weights are settled ones.
env: CartPole-v1
stop: {steps: 102_400}
algorithm:
  name: appo
  lr: [[0, 1e-3], [102_400, 0]]
numerics: {threads: 1}
