"""Files and archives, atomic writes and output directories."""
