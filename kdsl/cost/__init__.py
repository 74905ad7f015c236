"""The cost model's vocabulary. Each schedule writes its launches' estimates with it."""
