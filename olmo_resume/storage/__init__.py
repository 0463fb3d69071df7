"""Local and remote locations, atomic writes, and the thread pool."""
