# SAC on MuJoCo's HalfCheetah. It needs: pip install 'steadyrl[mujoco]'
#   steadyrl train examples/sac-halfcheetah.yaml --out runs/cheetah
env: HalfCheetah-v5
report_every: 5000
stop: {steps: 300_000, evaluation.return_mean: 5400}
evaluation: {every: 10_000, episodes: 5}
checkpoint: {every: 20_000}
algorithm: {name: sac, learning_starts: 5000}
numerics: {precision: bf16, threads: 1}
