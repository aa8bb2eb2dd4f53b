"""The commands. Each is one API call plus printing, and imports the API when it runs, so `--help` starts at once."""
