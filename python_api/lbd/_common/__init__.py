"""Small tools that the other packages share."""
