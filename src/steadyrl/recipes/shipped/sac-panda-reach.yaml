# A sparse goal, learnt by hindsight replay, which is on by default. Needs the panda extra.
env: panda_gym:PandaReach-v3
collect_steps: 50
report_every: 2000
stop: {steps: 20_000}
algorithm: {name: sac, updates_per_step: 0.5}
model: {hidden: [64, 64]}
numerics: {threads: 1}
