# The data's 40 episodes, from five snapshots of ppo-cartpole, have a mean return of 340.
data: cartpole-mixed.npz
env: CartPole-v1
stop: {steps: 4000}
algorithm: {name: cql}
numerics: {threads: 1}
