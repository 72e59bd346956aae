"""The sensor simulator, its sources, and the training patches that it produces."""
