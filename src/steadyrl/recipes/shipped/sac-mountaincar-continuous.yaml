# SAC's defaults. Every push costs, so doing nothing is a local optimum, which their pink noise gets past.
env: MountainCarContinuous-v0
stop: {steps: 49_984}
algorithm: {name: sac}
numerics: {threads: 1}
