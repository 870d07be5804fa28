"""The layout model, meshes, path rules and strategy files. Nothing here traces."""
