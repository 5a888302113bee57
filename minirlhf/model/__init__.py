"""The decoder, its weights and its adapters."""
