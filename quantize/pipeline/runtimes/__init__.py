"""Verifies an export in the runtime that it is for."""
