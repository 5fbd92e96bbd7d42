"""Every question about what another optimizer does."""
