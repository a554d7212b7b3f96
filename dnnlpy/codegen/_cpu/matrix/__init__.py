"""Products on AMX, the CPU's matrix unit: its registers, its loop, and the rows that it reads."""
