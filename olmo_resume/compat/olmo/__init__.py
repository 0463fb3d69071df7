"""Classic OLMo's checkpoint formats."""
