# Name the suit of an earlier card. An action changes no later reward, so the discount factor is 0.
env: popgym:popgym-RepeatPreviousEasy-v0
stop: {steps: 32_000}
algorithm:
  name: dqn
  gamma: 0
  n_step: 1
  reward_scale: 48  # to ±1
model: {memory: gru}
numerics: {threads: 1}
