"""Classic OLMo and Hugging Face checkpoints, read and written without their libraries."""
