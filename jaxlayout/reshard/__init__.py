"""Routes between layouts, and running them."""
