# The data's 50 episodes, from five snapshots of sac-pendulum, have a mean return of -446.
data: pendulum-mixed.npz
env: Pendulum-v1
stop: {steps: 20_000}
evaluation: {every: 20_000}
algorithm:
  name: iql
  lr: [[0, 2e-3], [20_000, 0]]
  tau: 0.02
  n_step: 5  # one action changes the return little, so one-step advantages drown in the critics' error
model: {hidden: [64, 64]}
numerics: {threads: 1}
