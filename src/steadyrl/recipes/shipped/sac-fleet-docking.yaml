# Five craft share one SAC policy. The batch and the ratio of learning to data stay the same at any num_envs:
#   steadyrl train sac-fleet-docking num_envs=39
env: steadyrl.tasks:FleetDocking
num_envs: 10
collect_steps: 100
report_every: 2000
stop: {steps: 20_000}
evaluation: {every: 20_000, episodes: 100}

algorithm: {name: sac, gamma: 0.8, batch_size: 256, initial_alpha: 0.1, target_entropy: -6, noise_exponent: 0}
model: {hidden: [64, 64]}
observations: {normalize: true}
actions: {scale: log}
numerics: {threads: 1}
