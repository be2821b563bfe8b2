"""What a job costs under each policy, on recorded prices and preemptions."""
