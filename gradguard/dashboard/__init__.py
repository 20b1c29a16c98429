"""The GradGuard tab in TensorBoard, and the same view as one HTML file. Both read event files alone."""
