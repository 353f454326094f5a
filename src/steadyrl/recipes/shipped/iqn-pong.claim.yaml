format_version: 1
metric: return_mean
at_least: 1.6
steps: 1_000_000
scored_by: training
from_step: 750_000
holds_for: every_seed
seeds: [16]
extra: atari
published:
  - {score: "-1.8", steps: 1_000_000, source: "Dopamine's IQN"}
  - {score: "1.6", steps: 1_000_000, source: "Dopamine's QR-DQN"}
