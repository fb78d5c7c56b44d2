"""Final scores with no tuning by the user."""
