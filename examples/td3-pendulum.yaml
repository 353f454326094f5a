env: Pendulum-v1
algorithm: {name: td3.py:TD3, batch_size: 128}
stop: {steps: 20_000}
