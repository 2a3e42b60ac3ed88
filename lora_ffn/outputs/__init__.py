"""Where a command may write: files and folders that are free, writable and none of its inputs."""
