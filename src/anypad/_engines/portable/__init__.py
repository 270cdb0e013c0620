"""The engine made of array-API operations, which trace, export and run anywhere."""
