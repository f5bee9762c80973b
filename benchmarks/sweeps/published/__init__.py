"""Published models, uploaded with no options and judged on real requests."""
