"""Files, locks, sockets and threads on this machine."""
