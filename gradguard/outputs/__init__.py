"""What a run tells and leaves behind: the console, the incident log, TensorBoard, reproducers and checkpoint state."""
