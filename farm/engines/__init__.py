"""From a workload, a variant and a platform to an artifact: the engines, the cache and the fork server."""
