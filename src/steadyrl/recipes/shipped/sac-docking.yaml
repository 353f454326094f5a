# One policy that moves by 0.5 at the start of an episode and by 0.00001 at its end.
env: steadyrl.tasks:Docking
num_envs: 8
report_every: 5000
stop: {steps: 16_000}

algorithm: {name: sac, gamma: 0.8, initial_alpha: 0.1, target_entropy: -6, noise_exponent: 0}
model: {hidden: [64, 64]}
actions: {scale: log}
numerics: {threads: 1}
