format_version: 1
metric: return_mean
at_least: 45.4
steps: 1_000_000
scored_by: training
from_step: 750_000
holds_for: every_seed
seeds: [16]
extra: atari
published:
  - {score: "44.4", steps: 1_000_000, source: "Dopamine's IQN"}
  - {score: "45.4", steps: 1_000_000, source: "Dopamine's QR-DQN"}
