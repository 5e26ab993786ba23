"""The `tile` dialect: its ops, layouts, targets, verifier and interpreter."""
