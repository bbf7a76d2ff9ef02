"""What a plan computes from constants alone runs once, before its first call, and is kept."""
