# The data's 40 episodes, from five snapshots of ppo-cartpole, have a mean return of 340.
data: cartpole-mixed.npz
env: CartPole-v1
stop: {steps: 2000}
algorithm:
  name: bc
  lr: [[0, 2e-3], [2000, 0]]
model: {hidden: [64, 64]}
numerics: {threads: 1}
