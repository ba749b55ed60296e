"""The store: its tables, its migrations, and the logs beside it."""
