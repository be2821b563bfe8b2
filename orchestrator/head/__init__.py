"""The head: a hub around the scheduler, and the services that plug into it.

It never imports the user's code or CuPy.
"""
