"""Where bytes come from and go to: inputs, the hub, and outputs that are whole or absent."""
