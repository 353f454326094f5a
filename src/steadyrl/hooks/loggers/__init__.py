"""TensorBoard, Weights & Biases, MLflow and CSV. Each follows the run's own files, from a process of its own."""
