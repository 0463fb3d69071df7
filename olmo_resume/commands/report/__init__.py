"""One self-contained HTML page that shows whole runs."""
