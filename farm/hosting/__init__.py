"""What a DeviceHost does: a monitor for each device, and its leases."""
