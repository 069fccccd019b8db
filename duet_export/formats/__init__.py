"""What a model's files hold, read without running anything."""
