"""The compiled engine, for plain arrays in host memory."""
