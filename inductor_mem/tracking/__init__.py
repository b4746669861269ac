"""What is known while tagging: one state object, one label registry, tags, and the recorder."""
