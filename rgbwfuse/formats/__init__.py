"""File formats: raw dumps, camera raws and DNG, images, video, tensors, tables and sensor files."""
