"""Where rows and events are shown: the console, TensorBoard, and Weights & Biases."""
