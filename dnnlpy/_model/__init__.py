"""`Model`, which runs a whole graph on users' arrays, and `compile`, which traces one."""
