"""Whole hashes of the files that are too large to read at every start.

A **copy** is a file as it lies now: with its inode and times, or its ETag. Each is hashed once.
"""
