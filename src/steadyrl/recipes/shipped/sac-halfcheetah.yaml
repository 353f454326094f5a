# Smaller networks and fewer updates than the paper's, for one CPU core. Needs the mujoco extra.
env: HalfCheetah-v5
num_envs: 8
collect_steps: 80
report_every: 10_000
stop: {steps: 300_000}
algorithm:
  name: sac
  learning_starts: 5000
  updates_per_step: 0.4
  tau: 0.01
  noise_exponent: 0
model: {hidden: [128, 128]}
observations: {normalize: true}
numerics: {threads: 1}
