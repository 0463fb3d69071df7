"""The network behind `remote`, which imports these only for a URL."""
