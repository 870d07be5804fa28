"""Tables and pictures, drawn from plain rows."""
