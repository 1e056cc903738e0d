"""Every use of another library's private names, one file a library. Each file's test fails when its library changes."""
