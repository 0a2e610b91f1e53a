"""Training through the apex code of published libraries."""
