"""Plans where each tensor lies in a device's memory."""
