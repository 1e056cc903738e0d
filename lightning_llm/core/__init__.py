"""The base classes that every task builds on, a user's as much as a built-in one."""
