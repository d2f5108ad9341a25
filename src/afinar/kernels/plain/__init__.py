"""Back ends in torch's own operations, for any float dtype and any device."""
