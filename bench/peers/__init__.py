"""The same work on this orchestrator and on its peers, each in an environment of its own."""
