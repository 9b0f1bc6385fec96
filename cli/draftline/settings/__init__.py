"""Typed settings, profiles and their precedence."""
