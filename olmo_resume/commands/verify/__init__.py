"""Shows that a config resumes exactly on this hardware."""
