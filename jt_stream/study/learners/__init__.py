"""Learners: the model of a task, with the code that trains and applies it."""
