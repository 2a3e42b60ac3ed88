"""Which matrices get adapters: count, plan and attach them, and read saved ones."""
