"""One reader for each file format. A reader gives the numbers that the file stores."""
