# Networks and batches smaller than the defaults, which are sized for MuJoCo.
env: Pendulum-v1
stop: {steps: 16_000}
algorithm: {name: sac, batch_size: 128, noise_exponent: 0}
model: {hidden: [64, 64]}
numerics: {threads: 1}
