"""Instances that follow a file's documents.

`documents` reads where they lie, `packer` deals them out to instances, and `store` keeps the result
so that no resume packs again.
"""
