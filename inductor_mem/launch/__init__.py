"""What `run` does to a script: it runs it, takes over its torch.compile, and follows it into its ranks."""
