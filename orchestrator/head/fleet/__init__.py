"""The head's rented nodes: it feeds the pure fleet, and carries out that fleet's orders."""
