"""The gate that every build goes through."""
