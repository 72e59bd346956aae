"""Public functions and classes that resolve presets and paths, and then call the packages below."""
