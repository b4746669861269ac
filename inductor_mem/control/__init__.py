"""Starts and stops tagging, and reads its results: the switch, record(), snapshot() and out-of-memory reports."""
