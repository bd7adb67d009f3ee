"""Private. Plans, and what stands between them and the extension."""
