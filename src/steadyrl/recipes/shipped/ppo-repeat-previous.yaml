# Name the suit of an earlier card. An action changes no later reward, so the discount factor is 0.
env: popgym:popgym-RepeatPreviousEasy-v0
stop: {steps: 61_440}
algorithm:
  name: ppo
  lr: [[0, 3e-3], [61_440, 0]]
  gamma: 0
  epochs: 4
model: {memory: gru, hidden: [32]}
numerics: {threads: 1}
