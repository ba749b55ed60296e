"""The only importer of Ray: its start-up, the supervisor, the actors and typed calls to them."""
