format_version: 1
metric: return_mean
at_least: 2700
steps: 300_000
scored_by: last_weights
episodes: 20
holds_for: every_seed
seeds: [11]
extra: mujoco
published:
  - {score: "2,948 ± 464", steps: 300_000, source: "the TD7 paper as quoted by seungju-k1m/sac-td3-td7, on v4"}
