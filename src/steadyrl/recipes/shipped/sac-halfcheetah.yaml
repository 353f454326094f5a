# The paper's networks and an update for each step: smaller networks with fewer updates stay below 7,000.
# A run stops once it is past the bar. Needs the mujoco extra.
env: HalfCheetah-v5
num_envs: 4
collect_steps: 80
report_every: 10_000
episode_window: 8
stop: {steps: 300_000, evaluation.return_mean: 8300}
evaluation: {every: 10_000, episodes: 10, from_return: 7000}
algorithm: {name: sac, learning_starts: 10_000, noise_exponent: 0}
numerics: {threads: 1, precision: auto}
