"""The protocol: frames and messages without I/O, and the two drivers that carry them."""
