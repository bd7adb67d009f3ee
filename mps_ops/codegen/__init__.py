"""Private. From the files in kernels/ to the text and the bytes that a launch needs."""
