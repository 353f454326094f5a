# PPO's defaults, with a rate that falls to 0, so that the last weights are settled ones.
env: CartPole-v1
stop: {steps: 61_440}
algorithm:
  name: ppo
  lr: [[0, 1e-3], [61_440, 0]]
numerics: {threads: 1}
