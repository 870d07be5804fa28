"""The passes that ``pipeline.py`` lists, one to a file or folder."""
