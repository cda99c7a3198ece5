"""Modules that join a frozen weight and its adapters."""
