"""Program rewrites: cancelled conversions and ratio splits."""
