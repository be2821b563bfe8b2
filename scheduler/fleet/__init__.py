"""What to rent, for how long, and when to give it back."""
