"""These are the compression methods. They know nothing of TVM or boards."""
