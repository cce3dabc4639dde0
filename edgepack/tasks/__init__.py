"""What a model is for: how its outputs become answers, how those are scored, and which errors matter."""
