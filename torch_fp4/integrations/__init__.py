"""Plugs into other libraries. Only this package imports them."""
