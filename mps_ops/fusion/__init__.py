"""Private. The fusion engine: docs/architecture.md follows a function through it."""
