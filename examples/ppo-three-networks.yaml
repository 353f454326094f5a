# The deviation's network ends in a tanh at 10, which passes no gradient. The run says so at step 0, with this remedy:
#   steadyrl train examples/ppo-three-networks.yaml
#   steadyrl train examples/ppo-three-networks.yaml model.initial_values.log_std.4.bias=1.0
env: steadyrl.tasks:Spacecraft
stop: {steps: 150_000}
model: {custom: three_networks.py:ThreeNetworks}
