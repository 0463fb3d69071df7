"""One script for each trainer that `benchmarks.throughput` compares. Each takes an OLMo config."""
