"""What surrounds a job: signals, Slurm, the node's agent, local ranks and the watchdog."""
