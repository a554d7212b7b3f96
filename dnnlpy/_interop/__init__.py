"""Bridges to other libraries. Each imports its library, and is itself imported only on use."""
