"""What is read from the rule table: independent dimensions, layers, layouts, linearity, liveness, arithmetic."""
