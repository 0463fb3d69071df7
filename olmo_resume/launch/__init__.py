"""What surrounds a job: signals, Slurm, local ranks and the watchdog."""
