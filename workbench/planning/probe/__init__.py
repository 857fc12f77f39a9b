"""Look-ups that need torch. They run the script's own code, in a helper process."""
