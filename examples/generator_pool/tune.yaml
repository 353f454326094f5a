# Twelve trials, each of which trains from a generator of its own, borrowed from a pool of two.
#   python examples/generator_pool/server.py &
#   steadyrl tune examples/generator_pool/tune.yaml
env: tracking.py:Tracking
env_config:
  wobble: {grid_search: [0.01, 0.05]}  # the hook turns this into the `url` that the env takes
algorithm:
  epochs: {grid_search: [2, 5, 10]}
  lr: {loguniform: [1e-4, 1e-2]}
stop: {steps: 20_000}
tune:
  metric: return_mean
  num_samples: 2
  parallel: 2
  before_trial: tracking.py:borrow_generator
  after_trial: tracking.py:return_generator
