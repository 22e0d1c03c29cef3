"""The method, as pure functions and small classes."""
