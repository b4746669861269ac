"""The recording format: its schema, writer and reader. Nothing here imports torch."""
