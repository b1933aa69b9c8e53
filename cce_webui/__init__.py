"""The Automatic1111 and Forge extension. Training runs in a child process; only guidance runs in the host's."""
