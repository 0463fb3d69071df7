"""Token files, the order in which they are read, and the batches made from them."""
