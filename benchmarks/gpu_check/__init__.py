"""What `scripts/gpu_check.sh` runs: its parts, their schedule, and what it leaves."""
