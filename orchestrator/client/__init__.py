"""The client: one core without I/O, a session that drives it, and its blocking and async faces."""
