"""Helpers for files: atomic writes, and arrays that are paged from disk."""
