"""The configs, the Slurm scripts and the manual, for those who have no checkout.

In a checkout these folders are links to the originals, and a wheel holds copies.
"""

from pathlib import Path

CONFIGS = Path(__file__).parent / "configs"
SLURM = Path(__file__).parent / "slurm"
DOCS = Path(__file__).parent / "docs"
