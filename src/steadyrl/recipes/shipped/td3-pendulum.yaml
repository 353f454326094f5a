# Networks and batches smaller than the defaults, which are sized for MuJoCo.
env: Pendulum-v1
stop: {steps: 24_000}
algorithm: {name: td3, batch_size: 128}
model: {hidden: [128, 128]}
numerics: {threads: 1}
