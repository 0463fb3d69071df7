"""The run's folder, as the job that holds it changes it."""
