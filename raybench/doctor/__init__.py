"""`raybench doctor`: what a sweep would train on, and a small sweep that shows whether that works."""
