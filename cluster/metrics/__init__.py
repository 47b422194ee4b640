"""What /metrics reports: each gateway counts, and any of them can give the sum."""
