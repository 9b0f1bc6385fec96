"""Every option as a typed setting, and the profiles and flags that set them."""
