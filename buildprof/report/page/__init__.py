"""The geometry of the HTML report's pictures. The templates hold the markup."""
