"""The pass that decides every collective on the data axes. It starts in ``rewrite.py``."""
