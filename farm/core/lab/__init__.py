"""The values that describe devices and their leases."""
