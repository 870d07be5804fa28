"""A small GPT-2 and its command line."""
