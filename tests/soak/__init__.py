"""A long steady load, under which nothing may keep growing."""
