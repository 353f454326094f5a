# The data's 50 episodes, from five snapshots of sac-pendulum, have a mean return of -446.
data: pendulum-mixed.npz
env: Pendulum-v1
stop: {steps: 10_000}
evaluation: {every: 10_000}
algorithm:
  name: td3_bc
  lr: [[0, 2e-3], [10_000, 0]]
  batch_size: 128
  tau: 0.02
  alpha: 10  # the data covers most actions, so the critic can be trusted. For an expert's, lower it to 0.1
model: {hidden: [64, 64]}
numerics: {threads: 1}
