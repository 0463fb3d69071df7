"""The training data, as all ranks open, hash and log it together."""
