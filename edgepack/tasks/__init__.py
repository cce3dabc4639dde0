"""Define how each task turns outputs into answers, how those are scored, and which errors matter."""
